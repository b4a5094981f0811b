"""The napari contributions: samples, readers, writers and widgets."""
