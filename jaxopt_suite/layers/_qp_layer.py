"""A layer whose output solves a quadratic program."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCSR
from jax.typing import ArrayLike

from jaxopt_suite import qp
from jaxopt_suite._core import Status, checks, jit
from jaxopt_suite._kernels import Backend, QPMethod
from jaxopt_suite._numerics.sparse_matrices import array_or_bcoo, map_floats
from jaxopt_suite.layers._frozen import freeze, thaw

_FIELDS = ("P", "G", "h", "A", "b", "lb", "ub", "h_lower", "penalty")


class QPLayer(eqx.Module):
    """Maps a linear cost q to the solution of a convex quadratic program.

    `layer(q) = argmin x'Px / 2 + q'x` subject to `h_lower <= G x <= h`, `A x = b` and
    `lb <= x <= ub`, by `qp.solve_qp` and with its implicit derivatives. It is written
    for one vector; under `jax.vmap` the matrices are factored once for the batch.

    What is given here is fixed, and stored so that no optimizer changes it. Pass what
    varies by sample, or is learned, as `data` at the call.

    Args:
        P: The positive semidefinite matrix, (n, n), or None. Any matrix may be sparse.
        G: The matrix of the inequalities.
        h: Their upper bounds.
        A: The matrix of the equalities.
        b: Their right-hand side.
        lb: Lower bounds on x.
        ub: Upper bounds on x.
        h_lower: Lower bounds on `G x`.
        penalty: As for `qp.solve_qp`, like all that follow.
        method: The algorithm.
        backend: The implementation.
        smoothing: Gives a linear program a derivative in q.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        max_steps: The step limit.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import layers
        >>> layer = layers.QPLayer(jnp.eye(3), A=jnp.ones((1, 3)), b=[1.0], lb=0.0)
        >>> q = jnp.array([-1.0, -0.5, 1.0])
        >>> print(layer(q).round(3) + 0, layer(q, {"b": [2.0]}).round(3) + 0)
        [0.75 0.25 0.  ] [1.25 0.75 0.  ]
    """

    _fields: dict[str, Any]
    _settings: dict[str, Any]
    method: QPMethod = eqx.field(static=True)
    backend: Backend = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def __init__(
        self,
        P: Any,
        G: Any = None,
        h: ArrayLike | None = None,
        A: Any = None,
        b: ArrayLike | None = None,
        lb: ArrayLike | None = None,
        ub: ArrayLike | None = None,
        *,
        h_lower: ArrayLike | None = None,
        penalty: ArrayLike | Mapping[str, ArrayLike | None] | None = None,
        method: QPMethod = "auto",
        backend: Backend = "auto",
        smoothing: ArrayLike | None = None,
        rtol: ArrayLike | None = None,
        atol: ArrayLike | None = None,
        max_steps: int = 10_000,
    ) -> None:
        given = zip(_FIELDS, (P, G, h, A, b, lb, ub, h_lower, penalty), strict=True)
        fields = {name: _as_pytree(name, value) for name, value in given}
        self._fields = freeze(jax.tree.map(_at_least_float32, fields))
        self._settings = freeze(checked_settings(smoothing, rtol, atol))
        self.method, self.backend = method, backend
        self.max_steps = checks.count("max_steps", max_steps)

    def __call__(
        self,
        q: ArrayLike,
        data: Mapping[str, Any] | None = None,
        *,
        init: qp.QPSolution | None = None,
        key: Array | None = None,
    ) -> Array:
        """Returns the minimiser, in the dtype of `q`.

        If the constraints conflict it is that of their relaxation. Any other failure,
        such as running out of steps, gives NaN and no gradient; `solve` tells why.

        Args:
            q: The linear term, (n,).
            data: Arguments from P to `penalty` to give or replace for this sample, by
                name, as in `{"h": h}`.
            init: An earlier solution to start from.
            key: Ignored; `eqx.nn.Sequential` passes one.
        """
        del key
        solution = self.solve(q, data, init=init)
        answered = solution.success | (solution.status == Status.INFEASIBLE)
        return jnp.where(answered, solution.x, jnp.nan)

    def solve(
        self,
        q: ArrayLike,
        data: Mapping[str, Any] | None = None,
        *,
        init: qp.QPSolution | None = None,
    ) -> qp.QPSolution:
        """Like calling the layer, but returns the whole `qp.QPSolution`."""
        q = checks.shaped("q", q, "n", because="(use jax.vmap for a batch)")
        data = {} if data is None else data
        checks.instance("data", data, Mapping, "a dict such as {'h': h}")
        for name in data:
            checks.choice("Each key of data", name, _FIELDS)
        return _solve(self, q, {k: _as_pytree(k, v) for k, v in data.items()}, init)


def checked_settings(smoothing: Any, rtol: Any, atol: Any) -> dict[str, Array]:
    """Returns those of a QP's traced settings that were given."""
    given = {"smoothing": smoothing, "rtol": rtol, "atol": atol}
    return {
        name: _at_least_float32(
            checks.scalar(name, value, ends="()" if name == "smoothing" else "[)")
        )
        for name, value in given.items()
        if value is not None
    }


def _as_pytree(name: str, value: Any) -> Any:
    if value is None or isinstance(value, BCSR):  # saved layers hold one as it is
        return value
    if name == "penalty" and isinstance(value, Mapping):
        return {key: _as_pytree(f"penalty[{key!r}]", x) for key, x in value.items()}
    if name.startswith("penalty"):
        checks.in_range(name, value, ends="[]")
    return array_or_bcoo(name, value)


def _at_least_float32(leaf: Array) -> Array:
    narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
    return leaf.astype(jnp.float32) if narrow else leaf


@jit
def _solve(layer: QPLayer, q: Array, data: dict[str, Any], init: Any) -> qp.QPSolution:
    cast = functools.partial(jnp.asarray, dtype=checks.float_dtype(q))
    arguments = map_floats(cast, thaw(layer._fields) | data | thaw(layer._settings))
    return qp.solve_qp(
        q=cast(q),
        **arguments,
        method=layer.method,
        backend=layer.backend,
        init=init,
        max_steps=layer.max_steps,
    )
