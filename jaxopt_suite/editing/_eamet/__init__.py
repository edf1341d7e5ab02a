"""EAMET, many edits of a language model at once. `_method` has the objective."""
