"""Reading and writing of images, text grids, points, tables and models."""
