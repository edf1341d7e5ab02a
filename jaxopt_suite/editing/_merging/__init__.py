"""Model merging and the optimizer's noise. `_method` has the noise scale."""
