"""Affines, grids and resampling."""
