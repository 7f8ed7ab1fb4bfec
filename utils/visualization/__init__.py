"""Draws boxes, image grids, plots and anchor figures."""
