from tests.batch.conftest import segmenter, texture_pair, tiff_writer, well_directory  # noqa: F401
