"""Text grids: GSLIB, ESRI ASCII and plain matrices."""
