"""DeMo, decoupled momentum. `_method` has the rule."""
