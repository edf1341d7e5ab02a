"""Trion and DCT-AdamW, which work on a few DCT columns. `_method` has the rules."""
