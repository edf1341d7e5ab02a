"""DTO-KD, weights for several losses. `_method` has the rules."""
