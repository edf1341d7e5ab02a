"""AutoQD, and the CMA-MAE that it runs on. `_method` has the descriptors."""
