"""Descent on any manifold. `_method` has the four steps."""
