"""The relaxed indicator matrix manifold, and its uses. `_method` defines it."""
