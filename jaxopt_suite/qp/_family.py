"""A user's family of problems, as training and the certificate take it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checks
from jaxopt_suite.qp import _arguments
from jaxopt_suite.qp._forms import make_form
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem, factorize, scale

Family = Mapping[str, Any]
_NAMES = ("P", "G", "A", *_arguments.Vectors._fields, "penalty")


def checked(problems: Any) -> dict[str, Any]:
    """Returns the arguments of `solve_qp` as arrays that share a leading axis."""
    checks.instance("problems", problems, Mapping, "a dict of solve_qp's arguments")
    if not {"P", "q"} <= set(problems) <= set(_NAMES):
        raise ValueError(
            f"problems must have the keys P and q, and may have {_NAMES}, got "
            f"{tuple(problems)}."
        )
    q = checks.real_array("problems['q']", problems["q"])
    checks.shape("problems['q']", q, "count", "n")
    if len(q) == 0:
        raise ValueError("problems must hold a problem, got none.")

    def check(name: str, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, Mapping):
            return {key: check(f"{name}[{key!r}]", x) for key, x in value.items()}
        array = checks.real_array(name, value)
        if array.ndim == 0:
            return jnp.broadcast_to(array, len(q))
        if array.shape[:1] != q.shape[:1]:
            raise ValueError(
                f"{name} must be one number, or have a leading axis of {len(q)} "
                f"problems as q has, got shape {array.shape}."
            )
        return array

    return check("problems", problems)


def _scaled(arguments: dict[str, Any]) -> tuple[Problem, Array]:
    blocks = _arguments.matrices(*map(arguments.get, "PGA"))
    given = {name: arguments.get(name) for name in _arguments.Vectors._fields}
    vectors = _arguments.vectors(blocks, **given)
    counts = _arguments.sizes(*blocks)
    dtype = checks.float_dtype(*_arguments.entries(*blocks), *vectors)
    penalties = _arguments.penalties(arguments.get("penalty"), counts)
    data, *_ = _arguments.as_data(blocks, vectors, penalties, dtype)
    form = make_form(*data[:3], box=data.box)
    factors = factorize(form, gram=False)
    rtol = jnp.asarray(precision_of(data.q).policy_floor, data.q.dtype)
    problem = scale(data, form, factors, rtol, 0 * rtol)
    valid = factors.scaling.finite & factors.convex & jnp.isfinite(problem.q).all()
    return problem, valid & ((data.lower <= data.upper) & (data.penalty >= 0)).all()


@jax.jit
def scaled(problems: dict[str, Any]) -> tuple[Problem, Array]:
    """Returns the problems as the engines see them, and which of them are valid."""
    return lax.map(_scaled, problems)


def take(problems: Any, index: Any) -> Any:
    """Indexes the leading axis of a pytree."""
    return jax.tree.map(lambda x: x[index], problems)
