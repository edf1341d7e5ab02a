"""Optimizers that now read a model otherwise, with the layouts that open old states."""

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from jaxopt_suite import optimizers

SHAPES = {"stack": (2, 8, 12), "scales": (2, 8), "query": (8, 2, 4), "bias": (8,)}


def two_axes(params):
    return jax.tree.map(
        lambda x: MuonDimensionNumbers() if x.ndim == 2 else None, params
    )


def last_axis(params):
    return jax.tree.map(lambda x: MuonDimensionNumbers(range(x.ndim - 1), -1), params)


def first_axis(params):
    return jax.tree.map(lambda x: MuonDimensionNumbers(range(1, x.ndim), 0), params)


# Format version 1 was written with no layout, with "flax", "equinox", and with none.
OPTIMIZERS = {
    "trion": lambda: optimizers.trion(0.1, rank=2, layout=two_axes),
    "dct_adamw": lambda: optimizers.dct_adamw(
        0.1, rank=2, error_feedback="int8", layout=last_axis
    ),
    "scale_by_dct_adam": lambda: optimizers.scale_by_dct_adam(2, layout=first_axis),
    "muon_cwd": lambda: optimizers.muon_cwd(
        0.1, muon_weight_dimension_numbers=two_axes
    ),
}


def _draw(seed):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(size=shape).astype("f4") for k, shape in SHAPES.items()}


def make(optimizer):
    return optimizer.update(_draw(1), optimizer.init(_draw(0)), _draw(0))[1]


def use(optimizer, state):
    return jax.jit(optimizer.update)(_draw(2), state, _draw(0))[0]
