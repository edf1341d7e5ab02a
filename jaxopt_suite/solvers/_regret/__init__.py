"""Regret matching on simplices and in games. `_method` has the rule."""
