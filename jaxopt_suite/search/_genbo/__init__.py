"""GenBO, generative Bayesian optimization. `_method` has the losses."""
