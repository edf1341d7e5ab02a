"""SPRIG, a search for a system prompt. `_method` has its two searches."""
