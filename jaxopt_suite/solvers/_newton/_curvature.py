"""The two matrices of a regularized Newton step: the curvature H and the metric B."""

import abc
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.sparse import BCOO, bcoo_update_layout
from jax.typing import DTypeLike

from jaxopt_suite._core import Objective, Status, checks, flatten, fori_loop, linearize
from jaxopt_suite._numerics import (
    GaussNewton,
    inverse_cholesky,
    matmul,
    safe_norm,
    unit_images,
)

if TYPE_CHECKING:
    import lineax as lx

# A block of rows of about this many entries stays in the cache while it is weighted.
_BLOCK_ENTRIES = 2**17
# The most entries of a sparse matrix that are dense at one time.
_SLAB_ENTRIES = 2**24


class Linear(NamedTuple):
    """A symmetric matrix: its product with a vector, and a way to form it."""

    matvec: Callable[[Array], Array]
    matrix: Callable[[], Array]


def by_products(matvec: Callable[[Array], Array], x: Array) -> Linear:
    """Returns the matrix that is formed from its products."""
    return Linear(matvec, lambda: unit_images(matvec, x))


def hessian(f: Callable[[Array], Array], x: Array) -> Linear:
    """Returns the exact Hessian, with the gradient linearized once."""
    return by_products(linearize(jax.grad(f), x)[1], x)


def _vector_fn(name: str, fn: Callable[..., Any], problem: Objective) -> Any:
    return lambda x: flatten(f"{name}'s result", problem.call(fn, x), x.dtype)[0]


class Curvature(eqx.Module):
    """An approximate Hessian, to which a regularizer's exact one may be added."""

    regularizer_fn: Callable[..., Any] | None

    @abc.abstractmethod
    def _main(self, problem: Objective, x: Array) -> Linear: ...

    def _linear(self, problem: Objective, x: Array) -> Linear:
        main = self._main(problem, x)
        if self.regularizer_fn is None:
            return main
        more = hessian(
            partial(problem.scalar, "regularizer_fn", self.regularizer_fn), x
        )
        return Linear(
            lambda v: main.matvec(v) + more.matvec(v),
            lambda: main.matrix() + more.matrix(),
        )

    def __call__(self, x: Any, *args: Any) -> "lx.AbstractLinearOperator":
        """Returns the matrix at x, as an operator on all of x's numbers in a vector."""
        import lineax as lx

        problem = Objective(jnp.sum, x, args, "x")
        linear = self._linear(problem, problem.x0)
        structure = jax.ShapeDtypeStruct(problem.x0.shape, problem.dtype)
        return lx.FunctionLinearOperator(linear.matvec, structure, lx.symmetric_tag)


class GaussNewtonCurvature(Curvature):
    """The Hessian of `loss(u(x))`, without the second derivatives of u.

    With J the Jacobian of u, that is `J.T @ hessian(loss) @ J`. The default loss is
    `|u|^p / p`, which gives `|u|^(p-2) J.T J + (p-2) |u|^(p-4) (J.T u)(J.T u).T`.

    Args:
        model_fn: `model_fn(x, *args)` gives u, an array or a pytree.
        loss_fn: `loss_fn(u, *args)` gives a scalar, and is convex in u.
        power: p, a static number from 2, where there is no `loss_fn`.
        rank_one: Whether to keep the last term alone. A step then needs no
            factorization. For `u = A @ x - b`, use it with the metric `A.T @ A`.
        regularizer_fn: A term `regularizer_fn(x, *args)` of f, whose Hessian is added.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> curvature = solvers.GaussNewtonCurvature(lambda x: x**2 - 1)
        >>> print(curvature(jnp.array([1.0, 2.0])).as_matrix())
        [[ 4.  0.]
         [ 0. 16.]]
    """

    model_fn: Callable[..., Any]
    loss_fn: Callable[..., Any] | None
    power: float = eqx.field(static=True)
    rank_one: bool = eqx.field(static=True)

    def __init__(
        self,
        model_fn: Callable[..., Any],
        loss_fn: Callable[..., Any] | None = None,
        *,
        power: float = 2.0,
        rank_one: bool = False,
        regularizer_fn: Callable[..., Any] | None = None,
    ) -> None:
        checks.function("model_fn", model_fn)
        checks.instance("power", power, numbers.Real, "a static number")
        checks.in_range("power", power, 2, math.inf)
        self.model_fn = model_fn
        self.loss_fn = checks.optional_function("loss_fn", loss_fn)
        self.power, self.rank_one = float(power), checks.flag("rank_one", rank_one)
        self.regularizer_fn = checks.optional_function("regularizer_fn", regularizer_fn)
        if loss_fn is not None and (power != 2 or rank_one):
            raise ValueError("power and rank_one are for no loss_fn, but got one.")

    def _main(self, problem: Objective, x: Array) -> Linear:
        model_fn, loss_fn = _vector_fn("model_fn", self.model_fn, problem), self.loss_fn
        if loss_fn is not None:
            as_tree = flatten("u", problem.call(self.model_fn, x))[1]

            def loss(u: Array) -> Array:
                return checks.objective("loss_fn", loss_fn(as_tree(u), *problem.args))

            general = GaussNewton(model_fn, x, loss)
            return Linear(general.matvec, general.matrix)
        plain = GaussNewton(model_fn, x)
        if self.power == 2 and not self.rank_one:
            return Linear(plain.matvec, plain.matrix)
        size = safe_norm(plain.outputs)
        along = plain.vjp(plain.outputs / jnp.where(size == 0, 1, size))
        factor, extra = size ** (self.power - 2), self.power - 2

        def matvec(v: Array) -> Array:
            first = 0 if self.rank_one else plain.matvec(v)
            return factor * (first + extra * matmul(along, v) * along)

        def matrix() -> Array:
            first = 0 if self.rank_one else plain.matrix()
            return factor * (first + extra * jnp.outer(along, along))

        return Linear(matvec, matrix)


def _weighted_gram(matrix: Array, weights: Array, dtype: Any) -> Array:
    """Returns `matrix.T @ diag(weights) @ matrix`, multiplied in blocks of rows."""
    rows, n = matrix.shape
    size, peak = min(rows, max(_BLOCK_ENTRIES // n, 512)), abs(weights).max()
    scaled = (weights / jnp.where(peak == 0, 1, peak)).astype(dtype)

    def add(i: Array, total: Array) -> Array:
        # The last block overlaps the one before, whose rows then weigh 0.
        first = jnp.minimum(i * size, rows - size)
        block = lax.dynamic_slice_in_dim(matrix, first, size).astype(dtype)
        new = first + jnp.arange(size) >= i * size
        kept = jnp.where(new, lax.dynamic_slice_in_dim(scaled, first, size), 0)
        return total + matmul(block.T * kept, block).astype(total.dtype)

    return peak * fori_loop(0, -(-rows // size), add, jnp.zeros((n, n), weights.dtype))


def _sparse_gram(matrix: BCOO, weights: Array, dtype: Any) -> Array:
    """As `_weighted_gram`. XLA is fast only on dense rows, so slabs are made dense."""
    matrix, (rows, n) = bcoo_update_layout(matrix, n_batch=0, n_dense=0), matrix.shape
    size = min(rows, max(_SLAB_ENTRIES // n, 1))
    count, (row, column) = -(-rows // size), matrix.indices.T
    weights = jnp.pad(weights, (0, count * size - rows)).reshape(count, size)

    def add(i: Array, total: Array) -> Array:
        own = jnp.where(row >= i * size, row - i * size, size)
        slab = jnp.zeros((size, n), dtype)
        slab = slab.at[own, column].add(matrix.data.astype(dtype), mode="drop")
        return total + _weighted_gram(slab, weights[i], dtype)

    return fori_loop(0, count, add, jnp.zeros((n, n), weights.dtype))


class WeightedGaussNewtonCurvature(Curvature):
    """`A.T @ diag(w) @ A`, for a matrix and weights that the user knows.

    For a linear model with a loss on each row, w is the losses' second derivatives, and
    this is the exact Hessian at a fraction of its cost. For
    `mu * logsumexp(A @ x / mu)` the weights are the softmax over mu.

    Args:
        factors_fn: `factors_fn(x, *args)` gives A and w. A is an array or a BCOO, with
            a column for each number of x, in the order of its leaves.
        dtype: The type in which to multiply when the matrix is formed. float32 is about
            three times as fast as float64, and does not limit the solution's accuracy.
            None is that of x.
        regularizer_fn: A term `regularizer_fn(x, *args)` of f, whose Hessian is added.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> curvature = solvers.WeightedGaussNewtonCurvature(
        ...     lambda x, A: (A, jnp.exp(A @ x)))
        >>> print(curvature(jnp.zeros(2), jnp.array([[1.0, 2.0]])).as_matrix())
        [[1. 2.]
         [2. 4.]]
    """

    factors_fn: Callable[..., Any]
    dtype: np.dtype | None = eqx.field(static=True)

    def __init__(
        self,
        factors_fn: Callable[..., Any],
        *,
        dtype: DTypeLike | None = None,
        regularizer_fn: Callable[..., Any] | None = None,
    ) -> None:
        checks.function("factors_fn", factors_fn)
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float type, got {dtype}.")
        self.factors_fn = factors_fn
        self.dtype = None if dtype is None else jnp.dtype(dtype)
        self.regularizer_fn = checks.optional_function("regularizer_fn", regularizer_fn)

    def _main(self, problem: Objective, x: Array) -> Linear:
        factors = problem.call(self.factors_fn, x)
        if not isinstance(factors, tuple) or len(factors) != 2:
            kind = type(factors).__name__
            raise TypeError(f"factors_fn must return A and w, got a {kind}.")
        a: Any = factors[0]
        sparse, name = isinstance(a, BCOO), "factors_fn's result"
        a = a if sparse else jnp.asarray(checks.real_array(name, a))
        w = jnp.asarray(checks.real_array(name, factors[1]))
        checks.shape("factors_fn's A", a, "rows", len(x), because="to match x")
        checks.shape("factors_fn's w", w, len(a), because="to match A")
        dtype = x.dtype if self.dtype is None else self.dtype
        w, own = w.astype(x.dtype), a.astype(x.dtype)
        if sparse:
            return Linear(
                lambda v: (w * (own @ v)) @ own, lambda: _sparse_gram(a, w, dtype)
            )
        return Linear(
            lambda v: matmul(w * matmul(own, v), own),
            lambda: _weighted_gram(a, w, dtype),
        )


class FisherCurvature(Curvature):
    """The empirical Fisher matrix, the sum of `outer(g_i, g_i)` over the examples.

    It converges linearly at best, and only where the losses can all reach 0.

    Args:
        losses_fn: `losses_fn(x, *args)` gives one loss for each example.
        mean: Whether f has the losses' mean, and not their sum.
        regularizer_fn: A term `regularizer_fn(x, *args)` of f, whose Hessian is added.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> curvature = solvers.FisherCurvature(lambda x: x**2, mean=True)
        >>> print(curvature(jnp.array([1.0, 2.0])).as_matrix())
        [[2. 0.]
         [0. 8.]]
    """

    losses_fn: Callable[..., Any]
    mean: bool = eqx.field(static=True)

    def __init__(
        self,
        losses_fn: Callable[..., Any],
        *,
        mean: bool = False,
        regularizer_fn: Callable[..., Any] | None = None,
    ) -> None:
        checks.function("losses_fn", losses_fn)
        self.losses_fn, self.mean = losses_fn, checks.flag("mean", mean)
        self.regularizer_fn = checks.optional_function("regularizer_fn", regularizer_fn)

    def _main(self, problem: Objective, x: Array) -> Linear:
        gram = GaussNewton(_vector_fn("losses_fn", self.losses_fn, problem), x)
        count = gram.outputs.size if self.mean else 1
        return Linear(lambda v: gram.matvec(v) / count, lambda: gram.matrix() / count)


def check_curvature(name: str, curvature: Any) -> Any:
    """Accepts the name of a curvature, or a function that gives one."""
    if not callable(curvature):
        checks.choice(name, curvature, ("exact", "zero"))
    return curvature


def is_low_rank(curvature: Any) -> bool:
    """Whether the gradient is an eigenvector, so that one product solves a step."""
    if isinstance(curvature, GaussNewtonCurvature):
        return curvature.rank_one and curvature.regularizer_fn is None
    return curvature == "zero"


def curvature_at(
    curvature: Any, problem: Objective, x: Array, factor: Array | float = 1
) -> Linear:
    """Evaluates any kind of curvature, for a multiple of the objective."""
    if curvature == "exact":
        return hessian(lambda x: factor * problem(x), x)
    given = _approximate(curvature, problem, x)
    return Linear(lambda v: factor * given.matvec(v), lambda: factor * given.matrix())


def _approximate(curvature: Any, problem: Objective, x: Array) -> Linear:
    if curvature == "zero":
        return by_products(jnp.zeros_like, x)
    if isinstance(curvature, Curvature):
        return curvature._linear(problem, x)
    import lineax as lx

    found, n = problem.call(curvature, x), len(x)
    if not isinstance(found, lx.AbstractLinearOperator):
        matrix = jnp.asarray(checks.real_array("curvature's result", found), x.dtype)
        checks.shape("curvature's result", matrix, n, n, because="to match x0")
        return Linear(lambda v: matmul(matrix, v), lambda: matrix)
    if (found.out_size(), found.in_size()) != (n, n):
        raise ValueError(
            f"curvature must give an operator of shape {(n, n)} to match x0, "
            f"got shape {(found.out_size(), found.in_size())}."
        )
    like = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), found.in_structure())
    as_input = flatten("curvature's input", like)[1]
    return Linear(
        lambda v: flatten("curvature's result", found.mv(as_input(v)), x.dtype)[0],
        lambda: found.as_matrix().astype(x.dtype),
    )


class Metric(NamedTuple):
    """A positive definite B: None for the identity, a diagonal, or a matrix."""

    matrix: Array | None
    root: Array | None  # R, with R.T @ R the inverse of B

    @classmethod
    def of(cls, matrix: Array | None) -> "Metric":
        """Factors B. The root is not finite unless B is positive definite."""
        if matrix is None:
            return cls(None, None)
        if matrix.ndim == 1:
            return cls(matrix, lax.rsqrt(matrix))
        return cls((matrix + matrix.T) / 2, inverse_cholesky(matrix))

    def faults(self) -> list[tuple[Array, Status]]:
        """Returns the cases for `first_status` in which B is no metric."""
        if self.matrix is None or self.root is None:
            return []
        return [
            (~jnp.isfinite(self.matrix).all(), Status.NON_FINITE),
            (~jnp.isfinite(self.root).all(), Status.INVALID_INPUT),
        ]

    def whiten(self, gradient: Array) -> Array:
        """Maps a gradient to the coordinates in which B is the identity."""
        if self.root is None:
            return gradient
        return (
            self.root * gradient if self.root.ndim == 1 else matmul(self.root, gradient)
        )

    def restore(self, step: Array) -> Array:
        """Maps a step back from those coordinates."""
        if self.root is None:
            return step
        return self.root * step if self.root.ndim == 1 else matmul(step, self.root)

    def dual_norm(self, gradient: Array) -> Array:
        """Returns the root of `g @ inv(B) @ g`."""
        return safe_norm(self.whiten(gradient))

    def norm(self, step: Array) -> Array:
        """Returns the root of `h @ B @ h`."""
        if self.matrix is None:
            return safe_norm(step)
        diagonal = self.matrix.ndim == 1
        return self.dual_norm(
            self.matrix * step if diagonal else matmul(self.matrix, step)
        )

    def dense(self, like: Array) -> Array:
        """Forms B."""
        if self.matrix is None:
            return jnp.eye(len(like), dtype=like.dtype)
        return jnp.diag(self.matrix) if self.matrix.ndim == 1 else self.matrix


def check_metric(metric: Any, problem: Objective) -> Array | None:
    """Accepts None, a diagonal or a matrix, for all of a problem's unknowns."""
    if metric is None:
        return None
    metric = checks.real_array("metric", metric)
    wanted = (problem.size,) * (1 if metric.ndim == 1 else 2)
    checks.shape("metric", metric, *wanted, because="to match the unknowns")
    return jnp.asarray(metric, problem.dtype)
