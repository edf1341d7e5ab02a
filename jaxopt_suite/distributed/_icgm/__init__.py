"""Federated optimization with a price on each round. `_method` has I-CGM."""
