"""The projection layer: its arguments, and its fixed data."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit
from jaxopt_suite._numerics.host_linalg import negligible
from jaxopt_suite._numerics.sparse_matrices import array_or_bcoo, cast, densified
from jaxopt_suite.layers._frozen import as_constants, freeze, thaw
from jaxopt_suite.layers._pinet._as_qp import (
    MOST_SPLITTING_LENGTH,
    is_polyhedron,
    project_as_qp,
    suits_qp,
)
from jaxopt_suite.layers._pinet._dual import to_blocks
from jaxopt_suite.layers._pinet._factors import factorize
from jaxopt_suite.layers._pinet._method import Options
from jaxopt_suite.layers._pinet._project import (
    ProjectionSolution,
    Settings,
    has_closed_form,
    project,
)
from jaxopt_suite.sets import ConvexSet
from jaxopt_suite.sets._internal import refuse_class

Constraints = ConvexSet | Sequence[ConvexSet] | Mapping[str, ConvexSet]
Data = Mapping[Any, Mapping[str, Any]]

_DEFAULT_RHO = {"auto": 2.0, "reduced": 2.0, "lifted": 5.0, "qp": 2.0}
# Tighter in float32 than the library's default, as feasibility is the layer's purpose.
_DEFAULT_RTOL = {"float32": 3e-6, "float64": 1e-8}


class ProjectionLayer(eqx.Module):
    """Maps a raw output to the nearest point that meets convex constraints.

    `layer(raw) = argmin |y - raw|` over the intersection of the sets. Put it last in a
    network and train on the objective itself. It is written for one vector: under
    `jax.vmap` each step is one matrix product for the whole batch.

    The rows are equilibrated and factored once, here. Douglas-Rachford splitting then
    runs until the optimality condition holds, and Newton steps finish the samples that
    it is slow on. On a polyhedron, an active-set method takes those that remain.
    Derivatives are implicit, in both modes and of any order. The sets are stored as
    integers, so no optimizer changes them; pass what varies by sample, or needs a
    derivative, as `data` at the call.

    After "Pinet: Optimizing hard-constrained neural networks with orthogonal projection
    layers" (Grontas, Terpin, Balta, D'Andrea and Lygeros, 2025).

    Args:
        constraints: One of the `sets`, a list of them, or a dict of them by name. Add
            your own as a subclass of `sets.ConvexSet`.
        method: "reduced" iterates on the inequality rows alone. "lifted" is the paper's
            iteration, on the variables too. "qp" takes a polyhedron to `qp.solve_qp`,
            sparsely, and has no use for `rho` and `newton_after`. "auto" is "qp" for
            over 2000 outputs with few entries in their rows, unless `rho` is given, and
            otherwise "reduced".
        rtol: The error to accept in a row, relative to that row's own terms. None is
            3e-6 in float32 and 1e-8 in float64, or with "qp" that solver's default.
        atol: The same for a row of unit length, in the units of the output. None is 0.
        max_steps: The limit on the steps of all methods together.
        rho: The penalty of the splitting, 1 / (2 sigma) in the paper. It changes the
            speed and not the result. None is a default; see also `autotune`.
        newton_after: The number of splitting steps before Newton steps take over, one
            sample at a time. With None they only refine a point at which splitting has
            converged, if rounding or a large neighbour hid a row's error from it.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import layers, sets
        >>> layer = layers.ProjectionLayer(
        ...     {"balance": sets.Equality([[1, 1, 1]], [1]), "limits": sets.Box(0, 1)})
        >>> raw = jnp.array([2.0, 0.25, 0.75])
        >>> print(layer(raw, {"balance": {"b": [2.0]}}).round(3))
        [1.   0.25 0.75]
        >>> print(layer.solve(raw, {"balance": {"b": [4.0]}}).success)
        False
    """

    _sets: Any
    _factors: Any
    _settings: Any  # rtol or None, atol, rho
    _names: tuple[str, ...] | None = eqx.field(static=True)
    _exact: bool = eqx.field(static=True)  # whether no tolerance was given
    method: str = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    newton_after: int | None = eqx.field(static=True)

    def __init__(
        self,
        constraints: Constraints,
        *,
        method: str = "auto",
        rtol: ArrayLike | None = None,
        atol: ArrayLike | None = None,
        max_steps: int = 500,
        rho: ArrayLike | None = None,
        newton_after: int | None = 200,
    ) -> None:
        checks.choice("method", method, tuple(_DEFAULT_RHO))
        if method == "qp" and rho is not None:
            raise ValueError(f"rho must be None with method='qp', got {rho!r}.")
        self.method = "reduced" if method == "auto" and rho is not None else method
        self.max_steps = checks.count("max_steps", max_steps)
        self.newton_after = (
            None if newton_after is None else checks.count("newton_after", newton_after)
        )
        self._names, listed = _listed(constraints)
        self._exact = rtol is None and atol is None
        settings = (
            None if rtol is None else checks.scalar("rtol", rtol),
            checks.scalar("atol", 0.0 if atol is None else atol),
            checks.scalar(
                "rho", _DEFAULT_RHO[method] if rho is None else rho, ends="()"
            ),
        )
        _, _, rho = settings = jax.tree.map(_widest, settings)
        self._sets, self._settings = freeze(listed), freeze(settings)

        # Without a matrix or a vector among the sets, only the call tells the length.
        n = next((x._length() for x in listed if x._length() is not None), None)
        factors = None
        if n is not None and not has_closed_form(listed):
            for one in listed:
                one._check_length("A point of the other constraints", n)
            if method_for(self.method, listed, n) != "qp":
                blocks, _ = to_blocks(jax.tree.map(_widest, densified(listed)), n)
                blocks = [
                    x._replace(matrix=_widest(x.matrix)) for x in densified(blocks)
                ]
                with np.errstate(all="ignore"):  # bad values get a status at the call
                    cutoff = negligible(_coarsest(listed))
                    factors = factorize(blocks, n, method, rho, cutoff)
        self._factors = freeze(factors)

    @property
    def constraints(self) -> tuple[ConvexSet, ...] | dict[str, ConvexSet]:
        """The sets: a dict if they were given by name, and otherwise a tuple."""
        listed = thaw(self._sets)
        if self._names is None:
            return listed
        return dict(zip(self._names, listed, strict=True))

    @property
    def rho(self) -> Array:
        """The penalty of the splitting."""
        return Settings(*thaw(self._settings)).rho

    def __call__(
        self,
        raw: ArrayLike,
        data: Data | None = None,
        *,
        init: ProjectionSolution | None = None,
        key: Array | None = None,
    ) -> Array:
        """Returns the projection of `raw`.

        Whatever `solve` would not call `SOLVED` gives NaN, and no gradient: an empty
        set, a non-finite input, or too few steps. `solve` has the best point found.

        Args:
            raw: A vector.
            data: Fields to replace for this sample, by the set's name or position, as
                in `{"balance": {"b": b}}`. Replacing a matrix is much slower than
                replacing a vector, as the call must factor it.
            init: An earlier solution to start from.
            key: Ignored; `eqx.nn.Sequential` passes one.
        """
        del key
        return _output(as_constants(self, raw), *self._arguments(raw, data, init))

    def solve(
        self,
        raw: ArrayLike,
        data: Data | None = None,
        *,
        init: ProjectionSolution | None = None,
        history: bool = False,
        progress: bool = False,
    ) -> ProjectionSolution:
        """Returns the projection with its status, violations and multipliers.

        Args:
            raw: A vector.
            data: As for calling the layer.
            init: An earlier solution to start from.
            history: Whether to record the value and the residual of each step.
            progress: Whether to show a bar.
        """
        flags = checks.flag("history", history), checks.flag("progress", progress)
        arguments = self._arguments(raw, data, init)
        return _solution(as_constants(self, raw), *arguments, *flags)

    def _arguments(
        self, raw: Any, data: Any, init: Any
    ) -> tuple[Array, tuple[dict[str, Array], ...], Array | None]:
        """Checks a call's arguments, and returns the data by the sets' positions."""
        raw = checks.shaped("raw", raw, "n", because="(use jax.vmap for a batch)")
        if init is not None:
            checks.instance("init", init, ProjectionSolution, "a result of solve")
        data = {} if data is None else data
        checks.instance("data", data, Mapping, "a dict such as {0: {'b': b}}")
        positions: dict[Any, int] = {x: i for i, x in enumerate(self._names or ())}
        positions |= {i: i for i in range(len(self._sets))}
        changes = tuple({} for _ in self._sets)
        for label, fields in data.items():
            if label not in positions:
                raise ValueError(
                    f"The keys of data must be among {list(positions)}, got {label!r}."
                )
            checks.instance(f"data[{label!r}]", fields, Mapping, "a dict of fields")
            one, change = self._sets[positions[label]], changes[positions[label]]
            known = [
                x.name for x in dataclasses.fields(one) if not x.metadata.get("static")
            ]
            for name, value in fields.items():
                if name not in known or name in change:
                    raise ValueError(
                        f"data[{label!r}] must name fields of the {type(one).__name__} "
                        f"once each, among {known}, got {name!r}."
                    )
                change[name] = array_or_bcoo(name, value)
        return raw, changes, None if init is None else init.multipliers


def _listed(constraints: Any) -> tuple[tuple[str, ...] | None, tuple[ConvexSet, ...]]:
    expected = "a set, a list of sets or a dict of sets by name"
    names = None
    if isinstance(constraints, Mapping):
        names, constraints = tuple(constraints), tuple(constraints.values())
        for name in names:
            checks.instance("Each name in constraints", name, str, "a string")
    listed = constraints if isinstance(constraints, list | tuple) else (constraints,)
    for one in listed:
        refuse_class("constraints", one)
        if hasattr(one, "linear_min") and not isinstance(one, ConvexSet):
            own = ", or call its own project" if hasattr(one, "project") else ""
            raise TypeError(
                "constraints must be sets that the layer can write as rows, got a "
                f"{type(one).__name__}, which is known by its linear oracle. "
                f"Minimise over it with solvers.frank_wolfe{own}."
            )
        checks.instance("constraints", one, ConvexSet, expected)
    return names, tuple(listed)


def method_for(method: str, constraints: Sequence[ConvexSet], n: int) -> str:
    """Resolves "auto", and refuses a method that cannot take these sets."""
    if has_closed_form(constraints):
        return "reduced"
    blocks, _ = to_blocks(constraints, n)
    if method == "qp" and not is_polyhedron(blocks):
        raise ValueError("method='qp' needs linear rows alone, got a ball or a cone.")
    if method == "qp" or (method == "auto" and suits_qp(blocks, n)):
        return "qp"
    if n > MOST_SPLITTING_LENGTH:
        raise ValueError(
            f"Splitting stores matrices of n x n, for n up to {MOST_SPLITTING_LENGTH}, "
            f"got {n}. Use method='qp', which takes linear rows alone."
        )
    return "reduced" if method == "auto" else method


def _widest(x: Any) -> Any:
    """Returns a known array on the host in float64, and a traced one at its widest."""
    known = checks.concrete(x)
    return x.astype(checks.float_dtype()) if known is None else known.astype(float)


def _coarsest(constraints: Sequence[ConvexSet], *others: np.dtype) -> np.dtype:
    """Returns the least precise dtype among the matrices and some others."""
    matrices = [getattr(x, name) for x in constraints for name in x._matrix_fields()]
    matrices = filter(eqx.is_inexact_array, jax.tree.leaves(matrices))
    dtypes = [checks.float_dtype(), *(x.dtype for x in matrices)]
    return max([*dtypes, *others], key=negligible)


def _run(
    layer: ProjectionLayer,
    raw: Array,
    changes: tuple[dict[str, Array], ...],
    start: Array | None,
    history: bool = False,
    progress: bool = False,
) -> tuple[ProjectionSolution, Array]:
    dtype = checks.float_dtype(raw, *jax.tree.leaves(changes))
    constraints = [
        dataclasses.replace(one, **fields)
        for one, fields in zip(thaw(layer._sets), changes, strict=True)
    ]
    for one in constraints:
        one._check_length("raw", len(raw))
    if start is not None and not has_closed_form(constraints):
        rows = len(to_blocks(constraints, len(raw))[1])
        checks.shape("init.multipliers", start, rows, because="to match the sets")

    factors = thaw(layer._factors)
    if factors is not None and (
        any(
            fields.keys() & one._matrix_fields()
            for one, fields in zip(constraints, changes, strict=True)
        )
        or factors.rows.shape[1] != len(raw)
        or factors.rows.dtype.itemsize < dtype.itemsize
    ):
        factors = None
    rtol, atol, rho = thaw(layer._settings)
    settings = Settings(_DEFAULT_RTOL[dtype.name] if rtol is None else rtol, atol, rho)
    precision = _coarsest(constraints, dtype)
    constraints, raw, start, settings = cast(
        (constraints, raw, lax.stop_gradient(start), settings), dtype
    )
    method = method_for(layer.method, constraints, len(raw))
    options = Options(
        method, layer.max_steps, layer.newton_after, history, progress, precision
    )
    if method == "qp":
        given = {} if layer._exact else {"rtol": settings.rtol, "atol": settings.atol}
        return project_as_qp(constraints, raw, start, given, options)
    with jax.default_matmul_precision("highest"):  # for the products in a user's set
        return project(constraints, factors, raw, start, settings, options)


@jit
def _output(*args: Any) -> Array:
    return _run(*args)[1]


@functools.partial(jit, static_argnums=(4, 5))
def _solution(*args: Any) -> ProjectionSolution:
    return _run(*args)[0]
