"""Listing and pairing. The files are empty, and a predicate stands for their content."""

import pytest

from napari_binatex.batch.directory_jobs import DirectoryJob


@pytest.fixture
def lister(tmp_path):
    def list_images(names, grey_names="", **options):
        for name in f"{names} {grey_names}".split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        if options.get("labels"):
            options["labels"] = tmp_path / options["labels"]
        grey_files = {tmp_path / name for name in grey_names.split()}
        selection = DirectoryJob.from_arguments("measure", tmp_path, None, **options).selection
        return selection.list_images(lambda file: file not in grey_files)

    return list_images


@pytest.fixture
def paired(lister):
    """Map each image to its problem, or to the names of its other files."""

    def pair_files(*names, **options):
        return {
            entry.name: entry.problem or " ".join(file.name for file in entry.inputs[1:])
            for entry in lister(*names, **options).entries
        }

    return pair_files


TREE = (
    "a.tif a_mask.png notes.txt ._a.tif p1/a.tif p1/deep/B.PNG .git/x.png masks/a.png out/a_seg.tif"
)


def test_masks_in_subdirectories_are_not_images(paired):
    assert paired(TREE) == {"a.tif": "a_mask.png", "p1/a.tif": "", "p1/deep/B.PNG": ""}
    assert paired(TREE, recursive=False, labels=False) == {"a.tif": ""}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.png", ["p1/deep/B.PNG"]),
        ("a.*", ["a.tif", "p1/a.tif"]),
        ("p1/a*", ["p1/a.tif"]),
        ("p1\\a*", ["p1/a.tif"]),
        (".\\p1\\deep\\*", ["p1/deep/B.PNG"]),
    ],
)
def test_pattern_selects_images_and_not_their_labels(paired, pattern, names):
    assert paired(TREE, pattern=pattern) == {name: paired(TREE)[name] for name in names}


def test_symlink_cycle_is_visited_once(paired, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list(paired("a.tif")) == ["a.tif"]


def test_one_file_per_channel(paired):
    pairs = paired(
        "A_d0.tif A_d1.tif A_d10.tif A_mask.tif d1_d0.tif d1_d1.tif d1_d0_cp_masks.png C_d0.tif",
        channels=["d1", "d0"],
    )
    assert pairs.pop("C_d0.tif").startswith("It needs one file for each of the channels d1, d0")
    assert pairs == {"A_d1.tif": "A_d0.tif A_mask.tif", "d1_d1.tif": "d1_d0.tif d1_d0_cp_masks.png"}


def test_channel_in_middle_of_name(paired):
    names = "r1-ch1sk1.tif r1-ch2sk1.tif r1-ch1sk2.tif r1-ch2sk2.tif"
    assert paired(names, channels=["ch1", "ch2"]) == {
        "r1-ch1sk1.tif": "r1-ch2sk1.tif",
        "r1-ch1sk2.tif": "r1-ch2sk2.tif",
    }


@pytest.mark.parametrize("pattern", ["*_nuclei.tif", "*_Nuclei"])
def test_label_pattern_selects_label_files(paired, pattern):
    pairs = paired("a.png a_nuclei.tif a_mask.tif b.png", label_pattern=pattern)
    assert pairs == {"a.png": "a_nuclei.tif", "b.png": "It needs one label file, but has []."}


def test_label_directory_mirrors_subdirectories(paired):
    pairs = paired("a.tif p/a.tif p/b.tif cells/a.png cells/p/a_segmented.tif", labels="cells")
    assert pairs == {
        "a.tif": "a.png",
        "p/a.tif": "a_segmented.tif",
        "p/b.tif": "It needs one label file, but has [].",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": "d0"}, "channels must list"),
        ({"channels": ["d0", "d1"]}, "no images .* with d0 or d1"),
        ({"label_pattern": "nuclei.tif"}, r"one \*"),
        ({"pattern": "*.png"}, r"no images .* match '\*.png'"),
        ({"labels": "absent"}, "no directory .*absent"),
    ],
)
def test_invalid_option_is_named(paired, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        paired("a.tif", **options)


def test_grey_image_is_not_a_mask_by_its_name(paired):
    grey_names = "liver.tif liver_GT.tif liver_DP.tif mask_1.tif GT/a.tif GT/day/a.tif b/a_seg.tif"
    expected = dict.fromkeys(grey_names.split(), "")
    expected |= {"liver_GT.tif": "liver_GT_mask.tif", "GT/a.tif": "a_mask.tif"}
    assert paired("liver_GT_mask.tif GT/a_mask.tif", grey_names) == expected


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (TREE, {}, {"masks/a.png": True, "notes.txt": False, "out/a_seg.tif": True}),
        ("a.tif a_mask.tif a.czi", {"labels": False}, {"a_mask.tif": False, "a.czi": True}),
        ("a.tif a.czi", {"pattern": "*.tif"}, {}),
        ("a_d0.tif a_d1.tif a_d2.tif", {"channels": ["d0", "d1"]}, {"a_d2.tif": False}),
        ("a.tif a_n.tif b_n.tif", {"label_pattern": "*_n.tif"}, {"b_n.tif": True}),
    ],
)
def test_every_skipped_file_is_listed(lister, names, options, expected):
    assert {path.name: path.is_unexpected for path in lister(names, **options).skipped} == expected


def test_cellpose_output_is_noted_with_its_image(lister):
    (entry,) = lister("a.tif a_cp_masks.png", "a_flows.tif").entries
    assert entry.note == "skipped as Cellpose output: a_flows.tif"
