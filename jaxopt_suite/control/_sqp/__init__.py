"""The SQP that `solve_nlp`, `solve_ocp` and `safety_filter` share."""
