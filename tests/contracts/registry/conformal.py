import equinox as eqx
import jax
import numpy as np

from jaxopt_suite import conformal
from tests.contracts.cases import Function

EXEMPT = {
    "conformal.ConformalRegressor": "the result of calibrate, and called in its case",
    "conformal.ConformalIntervals": "the result of calibrate_predictions, likewise",
    "conformal.DataSplit": "a result type",
    "conformal.EfficiencyBound": "a result type",
    "conformal.Regime": "an enumeration",
}
NO_PADDING = {"E6": "it has no weights or masks"}
LINE = eqx.nn.Linear(2, 2, key=jax.random.key(0))


def table(rng):
    return {"X": rng.normal(size=(12, 2)), "y": rng.normal(size=12)}


def keyed(rng):
    return table(rng) | {"key": rng.integers(2**32, size=2, dtype=np.uint32)}


CASES = [
    Function(
        name="conformal.pinball_loss",
        fn=conformal.pinball_loss,
        data=lambda rng: {
            "prediction": rng.normal(size=3),
            "y": rng.normal(size=3),
            "level": 0.3,
        },
        integers=("prediction", "y"),
        wrong={"level": 2.0, "y": "text"},
        loss=np.sum,
        wrt=("prediction",),
        exempt=NO_PADDING,
    ),
    Function(
        name="conformal.conformal_quantile",
        fn=conformal.conformal_quantile,
        data=lambda rng: {
            "scores": rng.normal(size=9),
            "alpha": 0.3,
            "mask": np.ones(9, bool),
        },
        integers=("scores",),
        wrong={"scores": np.ones((3, 3)), "alpha": 1.0, "mask": np.ones(9)},
        loss=np.sum,
        wrt=("scores",),
        padded=lambda data: (
            data
            | {
                "scores": np.pad(data["scores"], 1, constant_values=np.nan),
                "mask": np.pad(data["mask"], 1),
            }
        ),
    ),
    Function(
        name="conformal.calibrate",
        fn=lambda X, **rest: conformal.calibrate(abs, X, **rest).interval(X[0]),
        data=lambda rng: table(rng) | {"alpha": 0.3},
        integers=("X", "y"),
        wrong={"X": np.ones((3, 2)), "y": np.ones((12, 1)), "alpha": 0.0},
        loss=lambda ends: ends[1],
        wrt=("y",),
        exempt=NO_PADDING,
    ),
    Function(
        name="conformal.calibrate_predictions",
        fn=lambda predictions, **rest: conformal.calibrate_predictions(
            predictions, **rest
        ).interval(predictions[0]),
        data=lambda rng: {
            "predictions": rng.normal(size=(12, 2)),
            "y": rng.normal(size=12),
            "alpha": 0.3,
        },
        integers=("predictions", "y"),
        wrong={"predictions": np.ones((2, 12)), "y": np.ones((12, 1)), "alpha": 0.0},
        loss=lambda ends: ends[1],
        wrt=("predictions", "y"),
        exempt=NO_PADDING,
    ),
    Function(
        name="conformal.fit_quantiles",
        fn=conformal.fit_quantiles,
        data=lambda rng: keyed(rng) | {"levels": np.array([0.2, 0.8])},
        static={"model": LINE, "num_steps": 5},
        integers=("X", "y"),
        wrong={
            "levels": [5, 95],
            "model": abs,
            "optimizer": 0.1,
            "num_steps": 0,
            "radius": -1.0,
        },
        loss=lambda model: model.weight.sum(),
        wrt=("X",),
        exempt=NO_PADDING,
    ),
    Function(
        name="conformal.fit_conformal",
        fn=lambda X, **rest: conformal.fit_conformal(X, **rest).interval(X[0]),
        data=lambda rng: keyed(rng) | {"alpha": 0.3},
        static={"num_steps": 5},
        integers=("y",),
        wrong={
            "method": "mean",
            "train_size": 12,
            "key": 0,
            "model": eqx.nn.Linear(2, 3, key=jax.random.key(0)),
        },
        loss=lambda ends: ends[1],
        wrt=("y",),
        exempt=NO_PADDING,
    ),
    Function(
        name="conformal.efficiency_bound",
        fn=conformal.efficiency_bound,
        data=lambda rng: {
            "n": rng.uniform(9, 99, 2),
            "m": rng.uniform(9, 99, 2),
            "alpha": 0.3,
        },
        integers=("n", "m"),
        wrong={"n": 0, "alpha": 1.5, "weights": [1, 1]},
        loss=lambda found: found.value.sum(),
        wrt=("n",),
        exempt=NO_PADDING,
    ),
    Function(
        name="conformal.recommend_split",
        fn=conformal.recommend_split,
        data=lambda rng: {
            "alpha": rng.uniform(0.2, 0.4, ()),
            "weights": rng.uniform(1, 2, 4),
        },
        static={"size": 200},
        integers=("weights",),
        wrong={"size": 1, "alpha": 0.0, "weights": [1, 1, 1, -1]},
        loss=lambda found: found.bound,
        wrt=("weights",),
        exempt=NO_PADDING,
    ),
]
