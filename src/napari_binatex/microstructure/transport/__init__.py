"""Steady diffusion and conduction through a segmented plane or volume."""
