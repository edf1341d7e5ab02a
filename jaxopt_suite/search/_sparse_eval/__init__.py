"""SparseEval, a benchmark of a few items. `_method` has the choice of items."""
