"""AAPGA for submodular maximization. `_method` has the rule."""
