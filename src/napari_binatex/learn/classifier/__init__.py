"""Texture classification of images and objects."""
