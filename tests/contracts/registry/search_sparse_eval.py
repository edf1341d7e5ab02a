import numpy as np

from jaxopt_suite import search
from tests.contracts.cases import Function

EXEMPT = {"search.AnchorModel": "the result of sparse_eval, and called in its case"}


def estimate(scores, **rest):
    model = search.sparse_eval(scores, **rest)
    return model(scores[0, :2])


CASES = [
    Function(
        name="search.sparse_eval",
        fn=estimate,
        data=lambda rng: {
            "scores": rng.uniform(size=(8, 5)),
            "weights": rng.uniform(1, 2, 5),
            "key": rng.integers(2**32, size=2, dtype=np.uint32),
        },
        static={
            "num_anchors": 2,
            "predictor": "ridge",
            "start": "random",
            "num_refinements": 1,
        },
        integers=("weights",),
        wrong={
            "scores": np.ones(5),
            "num_anchors": 6,
            "predictor": "irt",
            "weights": -np.ones(5),
        },
        sensitive=("weights",),  # a NaN is a missing score
        loss=np.sum,
        wrt=(),
        exempt={"E6": "the choice of items is discrete"},
        tolerance=1e-4,
    ),
    Function(
        name="search.kendall_tau",
        fn=search.kendall_tau,
        data=lambda rng: {"a": rng.normal(size=6), "b": rng.normal(size=6)},
        integers=("a", "b"),
        wrong={"a": np.ones((2, 3)), "b": np.ones(5)},
        loss=np.sum,
        wrt=(),
        exempt={"E6": "ranks are discrete"},
    ),
]
