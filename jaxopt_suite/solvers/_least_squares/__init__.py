"""Levenberg-Marquardt for nonlinear least squares. `_method` has the rule."""
