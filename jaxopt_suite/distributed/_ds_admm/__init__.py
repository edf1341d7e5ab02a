"""Decentralized optimization over a network. `_method` has DS-ADMM."""
