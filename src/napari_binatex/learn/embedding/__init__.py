"""Texture embeddings of objects of any size, nearly invariant to rotation and illumination."""
