"""W_p transport between weighted points. `_method` has the algorithm."""
