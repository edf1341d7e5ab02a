"""Guided Policy Optimization. `_method` has the loss."""
