"""The interface between a solver's mathematics and the driver, `solve`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core._autodiff import grad, stop_gradient
from jaxopt_suite._core._implicit import envelope, implicit_root
from jaxopt_suite._core._loop import Report
from jaxopt_suite._core._solution import Solution
from jaxopt_suite._core._status import is_valid


class Optimality(NamedTuple):
    """The conditions that hold at a solution, from which its derivatives follow.

    Attributes:
        point: The solution, in any variables: with multipliers, or in a chart.
        value_fn: The objective or the Lagrangian, which is stationary at `point`.
        residual_fn: Is 0 at `point`. None is the gradient of `value_fn`.
        fields_fn: Gives the solution's fields that depend on `point`. By default
            `point` is x.
        linear_solver: A lineax solver for the Jacobian of `residual_fn`, or None.
        definite: Whether that Jacobian is positive semidefinite.
        valid: False gives zero derivatives, as bad input does.
        unique: False gives `point` alone a zero derivative.
    """

    point: Any
    value_fn: Callable[[Any], Array]
    residual_fn: Callable[[Any], Any] | None = None
    fields_fn: Callable[[Any], dict[str, Any]] = lambda x: {"x": x}
    linear_solver: Any = None
    definite: bool = False
    valid: ArrayLike = True
    unique: ArrayLike = True


class Method(eqx.Module):
    """A solver's settings and mathematics.

    Its fields are declared with `settings`. It needs `init`, `step` and `report`; the
    other functions have defaults for an unconstrained minimum. All but `optimality` and
    `differentiate` run without derivatives.

    Attributes:
        name: The progress bar's label.
        solution: The class of the result.
        resumes: What `init=` may be.
        best_by: Unless it is `SOLVED`, the finite iterate with the least of this is
            returned, or the last finite one.
        looped: Whether `vmap` becomes a loop on a CPU, so that no problem waits for the
            slowest and LAPACK sees no batch.
    """

    name: ClassVar[str] = "solve"
    solution: ClassVar[type[Solution]] = Solution
    resumes: ClassVar[type[Solution]] = Solution
    best_by: ClassVar[Literal["residual", "value", "last"]] = "residual"
    looped: ClassVar[bool] = False

    def prepare(self, problem: Any, x: Any) -> Any:
        """Returns the problem as the next five see it: scaled, say, or factored."""
        return problem

    @abc.abstractmethod
    def init(self, problem: Any, x: Any, warm: Any) -> Any:
        """Returns the first state, a pytree of arrays.

        x is the start as a vector, or None if the problem has none. `warm` is the
        user's `init` in the problem's dtype, or None.
        """

    @abc.abstractmethod
    def step(self, problem: Any, state: Any) -> Any:
        """Returns the next state."""

    @abc.abstractmethod
    def report(self, problem: Any, state: Any) -> Report:
        """Describes the iterate in a state, and says whether to stop."""

    def finish(self, problem: Any, found: Solution, state: Any) -> Any:
        """Returns what the functions below get in place of a large last state."""
        return state

    def fields(self, problem: Any, found: Solution, state: Any) -> dict[str, Any]:
        """Returns the result's extra fields, and any of `found` that are to change."""
        return {}

    def refusal(self, problem: Any) -> str | None:
        """Returns the error's text if the solution has no derivative."""
        return None

    def optimality(self, problem: Any, found: Solution, state: Any) -> Optimality:
        """Returns the optimality conditions. `found` has the x that `report` gave."""
        return Optimality(found.x, problem)

    def differentiate(
        self, problem: Any, found: Solution, state: Any
    ) -> dict[str, Any]:
        """Returns the fields that have derivatives. Override it for a closed form."""
        at = self.optimality(problem, found, state)
        valid = is_valid(found.status) & at.valid
        point = implicit_root(
            at.residual_fn or grad(at.value_fn),
            at.point,
            valid=valid & at.unique,
            linear_solver=at.linear_solver,
            definite=at.definite,
        )
        value = envelope(at.value_fn, point, valid=valid)
        return {"value": with_derivative_of(found.value, value)} | at.fields_fn(point)


def with_derivative_of(value: Array, other: Array) -> Array:
    """Returns `value`, with the derivative of another form of the same number."""
    return value + jnp.where(jnp.isfinite(other), other - stop_gradient(other), 0)
