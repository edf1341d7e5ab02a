"""Iterations on a symmetric matrix that is known only by its products."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import anywhere, fori_loop, while_loop
from jaxopt_suite._numerics._linalg import eigh, matmul
from jaxopt_suite._numerics._norms import largest, ratio, safe_norm
from jaxopt_suite._numerics._sampling import irregular


class Krylov(NamedTuple):
    """Where conjugate gradients ended."""

    x: Array
    residual: Array  # b - A @ x
    definite: Array  # whether all the curvature met was positive
    length: Array  # of x before the radius cut the last step, if there is a radius


class _Conjugate(NamedTuple):
    found: Krylov
    direction: Array
    square: Array  # of the residual, in the preconditioner's norm


def conjugate_gradients(
    matvec_fn: Callable[[Array], Array],
    b: Array,
    *,
    rtol: ArrayLike,
    max_steps: int,
    guess: Array | None = None,
    diagonal: Array | None = None,
    radius: Array | None = None,
) -> Krylov:
    """Lowers `x @ A @ x / 2 - b @ x` until the residual is `rtol` times b.

    It also ends at the step limit, or at a direction without positive curvature, with
    the iterate reached. A NaN in A or b gives NaN. It is not differentiable.

    Args:
        matvec_fn: Multiplies by A.
        b: The right-hand side.
        rtol: The relative tolerance, in the preconditioner's norm.
        max_steps: The step limit.
        guess: The start is its best multiple, so a stale one is no worse than 0.
        diagonal: A Jacobi preconditioner.
        radius: A trust region. A step that leaves it, or that has no positive
            curvature, ends on its boundary (Steihaug, 1983).
    """

    def precondition(v: Array) -> Array:
        return v if diagonal is None else v / diagonal

    def step(now: _Conjugate) -> _Conjugate:
        x, residual, length = now.found.x, now.found.residual, now.found.length
        direction = now.direction
        product = matvec_fn(direction)
        curvature = (direction * product).sum()
        definite = ~(curvature <= 0)
        alpha = jnp.where(definite, ratio(now.square, curvature), 0)
        if radius is not None:
            reached = size * safe_norm(x + alpha * direction)
            length = jnp.where(definite, reached, jnp.inf)
            edge = _to_boundary(size * x, direction, radius) / size
            alpha = jnp.where(length > radius, edge, alpha)
        residual = residual - alpha * product
        square = (residual * precondition(residual)).sum()
        return _Conjugate(
            Krylov(x + alpha * direction, residual, definite, length),
            precondition(residual) + square / now.square * direction,
            square,
        )

    def goes_on(now: _Conjugate) -> Array:
        inside = radius is None or now.found.length <= radius
        return (now.square > goal) & now.found.definite & inside

    size = safe_norm(b)
    b = ratio(b, size)
    x, residual = jnp.zeros_like(b), b
    goal = jnp.square(rtol) * (1 if diagonal is None else (b * b / diagonal).sum())
    if guess is not None:
        guess = ratio(guess, safe_norm(guess))
        product = matvec_fn(guess)
        alpha = ratio((b * guess).sum(), jnp.maximum((guess * product).sum(), 0))
        x, residual = alpha * guess, b - alpha * product
    first = Krylov(x, residual, jnp.array(True), jnp.zeros_like(size))
    direction = precondition(residual)
    start = _Conjugate(first, direction, (residual * direction).sum())
    found = while_loop(goes_on, step, start, max_steps=max_steps).found
    return found._replace(x=size * found.x, residual=size * found.residual)


def _to_boundary(x: Array, direction: Array, radius: Array) -> Array:
    """Returns the t >= 0 for which `x + t * direction` has the norm `radius`."""
    along, square = (x * direction).sum(), (direction**2).sum()
    slack = jnp.maximum(radius**2 - (x**2).sum(), 0)
    return ratio(slack, along + jnp.sqrt(along**2 + square * slack))


class _Residuals(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    image: Array  # of the direction
    energy: Array  # of the residual before
    running: Array
    steps: Array


def conjugate_residuals(
    matvec_fn: Callable[[Array], Array], rhs: Array, rtol: Array
) -> Array:
    """Solves a semidefinite system, in the least-squares sense if it has no solution.

    Conjugate gradients can diverge on a singular one.
    Under `vmap` the batch iterates in lockstep.
    """
    scale = 1 / jnp.where(largest(rhs) > 0, largest(rhs), 1)
    rhs = scale * rhs
    goal = rtol**2 * (rhs * rhs).sum()
    eps = float(jnp.finfo(rhs.dtype).eps)

    def advance(state: _Residuals) -> _Residuals:
        mapped = matvec_fn(state.residual)
        squared = (state.residual * state.residual).sum()
        energy = (state.residual * mapped).sum()
        running = state.running & (squared > goal) & (energy > eps * squared)
        keep = jnp.where(running, energy / state.energy, 0)
        direction = state.residual + keep * state.direction
        image = mapped + keep * state.image
        length = jnp.where(running, energy / (image * image).sum(), 0)
        return _Residuals(
            state.solution + length * direction,
            state.residual - length * image,
            direction,
            image,
            energy,
            running,
            state.steps + 1,
        )

    def unfinished(state: _Residuals) -> Array:
        # Exact arithmetic would need a step for each unknown.
        return anywhere(state.running) & (state.steps < 100 + 10 * len(rhs))

    zero, one = jnp.zeros_like(rhs), jnp.ones_like(goal)
    state = _Residuals(zero, rhs, zero, zero, one, goal > 0, jnp.int32(0))
    return while_loop(unfinished, advance, state).solution / scale


class _Power(NamedTuple):
    vector: Array
    value: Array
    rising: Array


def largest_eigenvalue(
    matvec_fn: Callable[[Array], Array], guess: Array, *, max_steps: int = 50
) -> tuple[Array, Array]:
    """Power iteration: returns an estimate from below, and its vector.

    It ends when a step raises the estimate by less than 0.1%. `guess` may be 0.
    """
    # Without this admixture a guess that is another eigenvector would stay one.
    mixed = irregular(guess)
    vector = ratio(guess, safe_norm(guess)) + 0.1 * ratio(mixed, safe_norm(mixed))

    def step(last: _Power) -> _Power:
        product = matvec_fn(last.vector)
        value = safe_norm(product)
        rising = value > (1 + 1e-3) * last.value
        return _Power(ratio(product, value), value, rising)

    first = _Power(
        ratio(vector, safe_norm(vector)), jnp.zeros((), guess.dtype), jnp.array(True)
    )
    last = while_loop(lambda x: x.rising, step, first, max_steps=max_steps)
    return last.value, last.vector


def lanczos_vector(
    matvec_fn: Callable[[Array], Array], like: Array, num_steps: int
) -> Array:
    """Returns a unit vector near the top eigenvector of a symmetric matrix."""
    n, steps = len(like), min(num_steps, len(like))

    def extend(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        basis, images, vector = carry
        size = safe_norm(vector)
        vector -= matmul(matmul(basis, vector), basis)
        # At the start, and in an invariant subspace, go on from an arbitrary vector.
        spent = safe_norm(vector) <= 100 * jnp.finfo(like.dtype).eps * size
        fresh = irregular(like, (i + 1).astype(like.dtype))
        vector = jnp.where(spent, fresh, vector)
        for _ in range(2):
            vector -= matmul(matmul(basis, vector), basis)
        vector /= safe_norm(vector)
        image = matvec_fn(vector)
        return basis.at[i].set(vector), images.at[i].set(image), image

    empty = jnp.zeros((steps, n), like.dtype)
    basis, images, _ = fori_loop(0, steps, extend, (empty, empty, empty[0]))
    vector = matmul(eigh(matmul(basis, images.T))[1][:, 0], basis)
    return vector / safe_norm(vector)
