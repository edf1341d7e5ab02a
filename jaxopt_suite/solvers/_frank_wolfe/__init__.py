"""Frank-Wolfe beyond short steps. `_method` has the rule."""
