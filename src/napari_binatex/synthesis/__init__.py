"""Inpainting and synthesis."""
