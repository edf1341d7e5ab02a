"""Prediction intervals with a finite-sample guarantee, around any model."""

from jaxopt_suite.conformal._efficiency import (
    DataSplit,
    EfficiencyBound,
    Regime,
    efficiency_bound,
    recommend_split,
)
from jaxopt_suite.conformal._method import (
    ConformalRegressor,
    calibrate,
    conformal_quantile,
    fit_conformal,
    fit_quantiles,
    pinball_loss,
)
from jaxopt_suite.conformal._predictions import (
    ConformalIntervals,
    calibrate_predictions,
)

__all__ = [
    "ConformalIntervals",
    "ConformalRegressor",
    "DataSplit",
    "EfficiencyBound",
    "Regime",
    "calibrate",
    "calibrate_predictions",
    "conformal_quantile",
    "efficiency_bound",
    "fit_conformal",
    "fit_quantiles",
    "pinball_loss",
    "recommend_split",
]
