"""A layer that solves a CVXPY problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite import qp
from jaxopt_suite._core import Solution, Status, checks, jit
from jaxopt_suite._kernels import Backend, QPMethod
from jaxopt_suite.layers._cvxpy._maps import find_maps, pick
from jaxopt_suite.layers._frozen import freeze, thaw
from jaxopt_suite.layers._qp_layer import checked_settings


class CvxpySolution(Solution):
    """What `CvxpyLayer.solve` returns.

    `x` is a tuple with the variables' values, and `value` the problem's objective. As
    in CVXPY, that is infinite for a problem that is infeasible or unbounded.

    Attributes:
        qp_solution: That of the QP which CVXPY reduces the problem to.
    """

    qp_solution: qp.QPSolution


class _Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    symmetric: bool


class CvxpyLayer(eqx.Module):
    """Maps the parameters of a CVXPY problem to its optimal variables.

    CVXPY reduces the problem to a QP once, here. A call applies the affine maps from
    the parameters to that QP's data in JAX, and then `qp.solve_qp`, densely or sparsely
    as suits it. So it needs no callback, and has derivatives in both modes and at
    second order. It is written for one example: batch it with `jax.vmap`. No optimizer
    changes the problem's constants. It needs the extra `cvxpy`.

    Args:
        problem: A `cvxpy.Problem` that is DPP, and needs no cone.
        parameters: All of its parameters, in the order of a call's values.
        variables: Those to return.
        method: As for `qp.solve_qp`, like all that follow.
        backend: The implementation.
        smoothing: Gives a linear program a derivative in its costs.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        max_steps: The step limit.

    Examples:
        >>> import cvxpy as cp
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import layers
        >>> x, y, price = cp.Variable(3), cp.Parameter(3), cp.Parameter(nonneg=True)
        >>> cost = cp.sum_squares(x - y) / 2 + price * cp.norm1(x)
        >>> layer = layers.CvxpyLayer(cp.Problem(cp.Minimize(cost)), [y, price], [x])
        >>> (shrunk,) = layer(jnp.array([3.0, 0.5, -2.0]), 1.0)
        >>> print(shrunk.round(3) + 0)
        [ 2.  0. -1.]
        >>> slope = jax.grad(lambda price: layer(shrunk, price)[0][0])(0.5)
        >>> print(slope.round(3))
        -1.0
    """

    _maps: Any
    _settings: dict[str, Any]
    _limits: Any
    _parameters: tuple[_Parameter, ...] = eqx.field(static=True)
    _maximizes: bool = eqx.field(static=True)
    method: QPMethod = eqx.field(static=True)
    backend: Backend = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def __init__(
        self,
        problem: Any,
        parameters: Sequence[Any],
        variables: Sequence[Any],
        *,
        method: QPMethod = "auto",
        backend: Backend = "auto",
        smoothing: ArrayLike | None = None,
        rtol: ArrayLike | None = None,
        atol: ArrayLike | None = None,
        max_steps: int = 10_000,
    ) -> None:
        self._settings = freeze(checked_settings(smoothing, rtol, atol))
        self.method, self.backend = method, backend
        self.max_steps = checks.count("max_steps", max_steps)
        self._maps = freeze(find_maps(problem, parameters, variables))
        self._limits = freeze([_limits(x) for x in parameters])
        self._maximizes = problem.objective.NAME == "maximize"
        self._parameters = tuple(
            _Parameter(
                x.name(),
                x.shape,
                any(x.attributes[kind] for kind in ("symmetric", "PSD", "NSD")),
            )
            for x in parameters
        )

    def __call__(
        self,
        *values: ArrayLike,
        init: CvxpySolution | None = None,
        key: Array | None = None,
    ) -> tuple[Array, ...]:
        """Returns the variables' values, or NaN and no gradient if the solve fails.

        Args:
            *values: One for each parameter, of its shape. Of a symmetric parameter the
                symmetric part is used, and of a sparse one the declared entries.
            init: An earlier solution to start from.
            key: Ignored; `eqx.nn.Sequential` passes one.
        """
        del key
        solution = self.solve(*values, init=init)
        return tuple(jnp.where(solution.success, x, jnp.nan) for x in solution.x)

    def solve(
        self, *values: ArrayLike, init: CvxpySolution | None = None
    ) -> CvxpySolution:
        """Like calling the layer, but also returns the objective and the status.

        A value against its parameter's declared sign or bounds gives `INVALID_INPUT`.
        """
        if len(values) != len(self._parameters):
            names = [x.name for x in self._parameters]
            raise TypeError(
                f"values must be one for each of {names}, got {len(values)}."
            )
        if init is not None:
            checks.instance("init", init, CvxpySolution, "a result of solve")
        because = "(use jax.vmap for a batch)"
        arrays = [
            checks.shaped(x.name, value, *x.shape, because=because)
            for x, value in zip(self._parameters, values, strict=True)
        ]
        return _solve(self, arrays, None if init is None else init.qp_solution)


def _limits(parameter: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds that a parameter was declared with, and its sign as one."""
    lower, upper = (
        x.toarray() if scipy.sparse.issparse(x) else np.asarray(x, float)
        for x in parameter.get_bounds()
    )
    return (
        np.maximum(lower, 0 if parameter.is_nonneg() else -np.inf),
        np.minimum(upper, 0 if parameter.is_nonpos() else np.inf),
    )


@jit
def _solve(layer: CvxpyLayer, values: list[Array], init: Any) -> CvxpySolution:
    maps, dtype = thaw(layer._maps), checks.float_dtype(*values)
    flat, outside = [], jnp.array(False)
    given = zip(layer._parameters, thaw(layer._limits), values, strict=True)
    for parameter, (lower, upper), value in given:
        value = value.astype(dtype)
        # CVXPY's reduction may rest on these.
        outside |= ((value < lower.astype(dtype)) | (value > upper.astype(dtype))).any()
        flat.append(((value + value.mT) / 2 if parameter.symmetric else value).ravel())
    arguments = {name: fn(flat, dtype) for name, fn in maps.arguments.items()}
    arguments["q"] = jnp.where(outside, jnp.nan, arguments["q"])
    found = qp.solve_qp(
        **arguments,
        **thaw(layer._settings),
        method=layer.method,
        backend=layer.backend,
        init=init,
        max_steps=layer.max_steps,
    )
    value = jnp.where(found.status == Status.UNBOUNDED, -jnp.inf, found.value)
    value = jnp.where(found.status == Status.INFEASIBLE, jnp.inf, value)
    value += maps.offset(flat, dtype)[0]
    return CvxpySolution(
        x=pick(found.x, maps.outputs),
        value=-value if layer._maximizes else value,
        status=jnp.where(outside, jnp.int32(Status.INVALID_INPUT), found.status),
        steps=found.steps,
        residual=found.residual,
        history=None,
        qp_solution=found,
    )
