"""Medical files, written by other libraries than the code under test uses for that direction."""

import nibabel
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from scipy.spatial.transform import Rotation

# (z, y, x), in Hounsfield units.
VOLUME = np.random.default_rng(0).integers(-1000, 1000, (6, 8, 10)).astype(np.int16)
MASK = np.zeros(VOLUME.shape, np.uint8)
MASK[1:4, 1:5, 2:8] = 1
MASK[4, 1:3, 2:5] = 1
SPACING = (3.0, 0.7, 0.5)
ORIGIN = (-30.0, 20.0, 10.0)
# From indices (x, y, z) to NIfTI's right, anterior and superior.
AFFINE = np.array([[-0.5, 0, 0, -10], [0, -0.7, 0, -20], [0, 0, 3, -30], [0, 0, 0, 1]])
OBLIQUE_AFFINE = AFFINE.copy()
OBLIQUE_AFFINE[:3] = Rotation.from_euler("xz", (12, 20), degrees=True).as_matrix() @ AFFINE[:3]
PATIENT_TEXTS = ("Roe", "MRN4711", "19570304")


def write_nifti(path, values=VOLUME, affine=AFFINE, axis_codes=None, crop=()):
    """Write (z, y, x) `values`; optionally a part of them, or with the axes `axis_codes`."""
    nifti = nibabel.Nifti1Image(values.T, affine)
    nifti = nifti.slicer[crop[::-1]] if crop else nifti
    if axis_codes:
        orientations = nibabel.orientations
        current = orientations.io_orientation(affine)
        nifti = nifti.as_reoriented(
            orientations.ornt_transform(current, orientations.axcodes2ornt(axis_codes))
        )
    nifti.header["descrip"] = " ".join(PATIENT_TEXTS)
    nibabel.save(nifti, path)
    return path


def create_dataset(stored, **attributes):
    """Return an axial CT dataset of uint16 `stored` values, with a patient's identifiers."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(stored.astype(np.uint16), "MONOCHROME2", 16)
    dataset.PatientName, dataset.PatientID, dataset.PatientBirthDate = PATIENT_TEXTS
    defaults = {"Modality": "CT", "SeriesInstanceUID": "1.2.3", "SeriesNumber": 2}
    for keyword, value in (defaults | attributes).items():
        setattr(dataset, keyword, value)
    return dataset


def write_series(directory, values=VOLUME, name="IM{}", get_attributes=lambda _: {}, **attributes):
    """Write a file per slice, with names and instance numbers in another order than positions."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, number in enumerate(np.random.default_rng(1).permutation(len(values)).tolist()):
        geometry = {
            "InstanceNumber": number,
            "ImagePositionPatient": [ORIGIN[2], ORIGIN[1], ORIGIN[0] + index * SPACING[0]],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": list(SPACING[1:]),
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
        }
        paths.append(directory / name.format(number))
        dataset = create_dataset(
            values[index] + 1024, **geometry | attributes | get_attributes(index)
        )
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths
