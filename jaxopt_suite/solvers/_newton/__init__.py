"""Regularized Newton steps with approximate Hessians. `_method` has the rule."""
