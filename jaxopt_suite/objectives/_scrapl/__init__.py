"""SCRAPL, a scattering loss on one random path. `_method` has the loss."""
