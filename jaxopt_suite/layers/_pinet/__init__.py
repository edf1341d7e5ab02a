"""Πnet: a layer that projects onto convex constraints. `_method` has the rule."""
