"""Shared n-D infrastructure: image stacks, validation, tiling, threads and progress."""
