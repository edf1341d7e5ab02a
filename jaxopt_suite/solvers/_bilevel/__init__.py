"""F2SA-p for bilevel problems. `_method` has the rule."""
