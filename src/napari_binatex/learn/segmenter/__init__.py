"""Pixel classification from sparse annotations."""
