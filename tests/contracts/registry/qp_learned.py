import json

import numpy as np

from jaxopt_suite import qp
from tests.contracts.cases import Function, Reader

CHAOTIC = "training amplifies rounding, so no two ways of running it agree"
EXEMPT = {
    "qp.Certificate": "a result type",
    "qp.StochasticPolicy": "a container",
    "qp.train_certified_policy": CHAOTIC,
    "qp.train_policy": CHAOTIC,
}
SHAPES = {
    "row_cell": (19, 4),
    "row_layer": (19, 1),
    "row_output": (19, 2),
    "summary_cell": (6, 16),
    "summary_output": (5, 1),
}
WEIGHTS = {name: np.full(shape, 0.5).tolist() for name, shape in SHAPES.items()}


def text(**changes):
    header = {"format": "jaxopt_suite.deep_flexqp", "version": 1, "hidden_size": 1}
    contents = header | {"horizon": 9, "refactor_every": 2, "weights": WEIGHTS}
    return json.dumps(contents | changes, separators=(",", " : ")).replace("],", "],\n")


def certify(q, key, **settings):
    noisy = qp.StochasticPolicy(qp.DeepFlexQP.pretrained(), 0.01)
    problems = {"P": np.ones((3, 1, 1), q.dtype), "q": q, "lb": 0 * q}
    given = {
        "posterior": noisy,
        "prior": noisy,
        "problems": problems,
        "unroll_length": 1,
    }
    return qp.pac_bayes_bound(**given | settings, key=key, num_samples=8)


CASES = [
    Reader(
        name="qp.DeepFlexQP:file",
        fn=qp.DeepFlexQP.load,
        text=text(),
        damaged={
            "got version 2": text(version=2),
            "its format must be": text(format="safetensors"),
            "the limit of 256": text(hidden_size=10**12),
            "row_cell must have shape (20, 8)": text(hidden_size=2),
            "weights must hold": text(weights={}),
            "finite numbers": text().replace("0.5", "NaN", 1),
            "not the JSON": "\x80\x04pickle",
        },
    ),
    Function(
        name="qp.pac_bayes_bound",
        fn=certify,
        data=lambda rng: {
            "q": rng.uniform(1, 2, (3, 1)),
            "key": rng.integers(99, size=2, dtype=np.uint32),
        },
        wrong={"prior": None, "delta": 1.0, "unroll_length": 101, "problems": {"P": 1}},
        sensitive=(),  # a broken problem has the loss 1, so that the bound still holds
        loss=lambda certificate: certificate.bound,
        wrt=(),
        tolerance=1e-3,
        exempt={"E6": "each problem is a sample, so padding changes the family"},
    ),
]
