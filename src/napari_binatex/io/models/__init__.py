"""Model files in the `.binatex` format."""
