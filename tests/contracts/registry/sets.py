import jax.numpy as jnp
import numpy as np

from jaxopt_suite import sets
from tests.contracts.cases import Function

EXEMPT = {
    "sets.ConvexSet": "a base class; tests/layers/test_own_sets.py has subclasses",
    "sets.Rows": "a record",
}
NO_PADDING = {"E6": "a zero entry takes its share of the sum, so it is no padding"}


def case(kind, fields, wrong, padded=None, **more):
    def measure(x, **fields):
        made = kind(**fields)
        if kind in (sets.Inequality, sets.SecondOrderCone):
            return (made.violation(x),)
        return made.project(x), made.violation(x)

    def data(rng):
        return {"x": 3 * rng.normal(size=4)} | fields(rng)

    names = tuple(data(np.random.default_rng(0)))
    return Function(
        name=f"sets.{kind.__name__}",
        fn=measure,
        data=data,
        integers=names,
        wrong=wrong | {"x": np.ones((2, 4))},
        loss=lambda result: sum(jnp.sin(x).sum() for x in result),
        wrt=names,
        padded=padded,
        **more,
    )


def with_zeros(*names):
    """Returns a function that appends zeros to the first axis of some arguments."""

    def pad(x):
        return np.concatenate([x, np.zeros_like(x[:1])])

    return lambda data: data | {name: pad(data[name]) for name in names}


def radius(rng):
    return {"radius": 1.5}


CASES = [
    case(
        sets.Equality,
        lambda rng: {"A": rng.normal(size=(2, 4)), "b": rng.normal(size=2)},
        {"A": np.ones(4), "b": np.ones(3)},
        with_zeros("A", "b"),
    ),
    case(
        sets.Inequality,
        lambda rng: {"C": rng.normal(size=(2, 4)), "upper": rng.normal(size=2)},
        {"C": "text", "lower": np.ones(3), "upper": np.ones((2, 1))},
        with_zeros("C", "upper"),
    ),
    case(
        sets.SecondOrderCone,
        lambda rng: {"F": rng.normal(size=(2, 4)), "a": rng.normal(size=2), "c": 0.1},
        {"F": np.ones(4), "a": np.ones(3), "f": np.ones(3), "c": np.ones(2)},
        with_zeros("F", "a"),
    ),
    case(
        sets.Box,
        lambda rng: {"lower": -rng.uniform(size=4), "upper": 1.0},
        {"lower": np.ones((2, 2)), "upper": np.ones(3), "indices": [0, 0, 1, 2]},
        with_zeros("x", "lower"),
    ),
    case(sets.Simplex, radius, {"radius": np.ones(2)}, exempt=NO_PADDING),
    case(sets.L1Ball, radius, {"center": np.ones((4, 1))}, with_zeros("x")),
    case(sets.L2Ball, radius, {"indices": [0.5]}, with_zeros("x")),
]
