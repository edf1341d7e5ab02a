"""The problems that a policy is trained and certified on, as the ADMM sees them."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import FALSE, checks, jit
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp import _arguments
from jaxopt_suite.qp._constants import precision_of
from jaxopt_suite.qp._forms import Form
from jaxopt_suite.qp._optimality import admissible, multiplier_update
from jaxopt_suite.qp._problem import Problem, factorize, scale
from jaxopt_suite.qp._result import QPSolution

_NAMES = ("P", "G", "A", *_arguments.Vectors._fields, "penalty", "init")
_OF_START = "x", "y", "z", "z_box"


class Scaled(NamedTuple):
    """A problem and its start, or a family with a leading axis of problems.

    Attributes:
        problem: Its `rtol` is the residual under which training sees no gain.
        x: The start.
        y: Its multipliers.
        valid: Whether the problem is finite and convex.
        first: The `natural_residual` of the start, if errors are relative to that.
        noise: The residual that then counts as 0.
    """

    problem: Problem
    x: Array
    y: Array
    valid: Array
    first: Any = None
    noise: Any = None

    def at(self, index: Any) -> "Scaled":
        """Returns one problem."""
        return jax.tree.map(lambda x: x[index], self)

    def reduction(self, x: Array, Cx: Array, y: Array) -> Array:
        """Returns the fraction of the first residual that is left."""
        residual = natural_residual(self.problem, x, Cx, y)
        return jnp.where(residual <= self.noise, 0, residual / self.first)


class Subproblems(eqx.Module):
    """QPs that another solver has posed, each with its matrices, units and start."""

    @property
    @abc.abstractmethod
    def _batch_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _scaled(self, *, differentiable: bool) -> Scaled:
        """Returns one problem. Training needs the derivatives of its products."""


Family = Mapping[str, Any] | Subproblems


def natural_residual(problem: Problem, x: Array, Cx: Array, y: Array) -> Array:
    """The largest error in stationarity, feasibility and complementarity."""
    updated = multiplier_update(problem, Cx, y, jnp.ones((), y.dtype))
    of_rows = jnp.clip(updated, -problem.penalty, problem.penalty) - y
    return largest(jnp.concatenate([problem.gradient(x, y), of_rows]))


def relative_to_start(
    form: Form,
    q: Array,
    lower: Array,
    upper: Array,
    penalty: Array,
    *,
    start: tuple[Array, Array],
    noise: Array,
    valid: Array,
) -> Scaled:
    """Returns a problem that is in good units already, with no test but `reduction`."""
    one, (x, y) = jnp.ones((), q.dtype), start
    others: Any = dict.fromkeys(Problem._fields[5:], one) | {"exact": FALSE}
    problem = Problem(form, q, lower, upper, penalty, **others)
    y = admissible(problem, y, penalty)
    first = (
        natural_residual(problem, x, form.jvp(x), y) + precision_of(q).negligible ** 2
    )
    problem = problem._replace(rtol=precision_of(q).policy_floor * first + noise)
    return Scaled(problem, x, y, valid & jnp.isfinite(first), first, noise)


def count_of(problems: Family) -> int:
    """Returns the number of problems in a checked family."""
    if isinstance(problems, Subproblems):
        return problems._batch_shape[0]
    return len(problems["q"])


def checked(problems: Any) -> Family:
    """Returns a family whose arrays share a leading axis."""
    if isinstance(problems, Subproblems):
        if len(shape := problems._batch_shape) != 1 or not shape[0]:
            raise ValueError(
                "problems must have one leading axis that is not empty, as from "
                f"jax.vmap, got the shape {shape}."
            )
        return problems
    expected = "a dict of solve_qp's arguments, or a control.StageQP"
    checks.instance("problems", problems, Mapping, expected)
    if not {"P", "q"} <= set(problems) <= set(_NAMES):
        raise ValueError(
            f"problems must have the keys P and q, and may have {_NAMES}, got "
            f"{tuple(problems)}."
        )
    q = checks.shaped("problems['q']", problems["q"], "count", "n")
    if len(q) == 0:
        raise ValueError("problems must hold a problem, got none.")

    def check(name: str, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, Mapping):
            return {key: check(f"{name}[{key!r}]", x) for key, x in value.items()}
        if isinstance(value, QPSolution):
            parts = {key: getattr(value, key) for key in (*_OF_START, "status")}
            blank: Any = dict.fromkeys(vars(value))
            return QPSolution(**blank | check(name, parts))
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


def _scaled(arguments: dict[str, Any]) -> Scaled:
    blocks = _arguments.matrices(*map(arguments.get, "PGAq"))
    given = {name: arguments.get(name) for name in _arguments.Vectors._fields}
    vectors = _arguments.vectors(blocks, **given)
    dtype = checks.float_dtype(*blocks.entries, *vectors)
    penalties = _arguments.penalties(arguments.get("penalty"), blocks.sizes)
    data, *_ = _arguments.as_data(
        blocks, vectors, penalties, dtype, keep_sparse=blocks.only_sparse
    )
    form = data.form()
    factors = factorize(form, gram=False)
    rtol = jnp.asarray(precision_of(data.q).policy_floor, data.q.dtype)
    problem = scale(data, form, factors, rtol, 0 * rtol)
    start = _arguments.start(arguments.get("init"), blocks.sizes)
    x, y = _arguments.stacked_start(start, blocks.sizes, data)
    x, y = x / problem.x_unit, y / problem.y_unit
    valid = jnp.isfinite(jnp.concatenate([problem.q, x, y])).all()
    valid &= factors.scaling.finite & factors.convex
    valid &= ((data.lower <= data.upper) & (data.penalty >= 0)).all()
    return Scaled(problem, x, admissible(problem, y, problem.penalty), valid)


@functools.partial(jit, static_argnames="differentiable")
def scaled(problems: Family, *, differentiable: bool = True) -> Scaled:
    """Scales each problem, and tests it."""
    if isinstance(problems, Subproblems):
        return lax.map(lambda x: x._scaled(differentiable=differentiable), problems)
    return lax.map(_scaled, problems)
