"""Sobolev gradient ascent on grids. `_method` has the step."""
