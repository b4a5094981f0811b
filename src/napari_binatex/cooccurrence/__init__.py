"""Grey-level co-occurrence: matrices, Haralick features, per-object tables and texture maps."""
