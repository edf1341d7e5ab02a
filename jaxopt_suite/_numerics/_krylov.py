"""Iterations on a positive semidefinite matrix that is known only by its products."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics._norms import safe_norm


def _ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, or 0 where `bottom` is not positive."""
    return jnp.where(bottom <= 0, 0, top / jnp.where(bottom <= 0, 1, bottom))


def conjugate_gradients(
    matvec_fn: Callable[[Array], Array],
    b: Array,
    *,
    rtol: ArrayLike,
    max_steps: int,
    guess: Array | None = None,
) -> Array:
    """Lowers `x @ A @ x / 2 - b @ x` until `norm(A @ x - b) <= rtol * norm(b)`.

    It starts at the best multiple of `guess`, so a stale one is no worse than 0. It
    also ends at the step limit, or at a direction without positive curvature, and then
    returns the iterate reached. A NaN in A or b gives NaN. It is not differentiable.
    """
    size = safe_norm(b)
    b = _ratio(b, size)
    x, residual = jnp.zeros_like(b), b
    if guess is not None:
        guess = _ratio(guess, safe_norm(guess))
        product = matvec_fn(guess)
        length = _ratio((b * guess).sum(), (guess * product).sum())
        x, residual = length * guess, b - length * product

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, square, steps = carry
        product = matvec_fn(direction)
        curvature = (direction * product).sum()
        length = _ratio(square, curvature)
        residual = residual - length * product
        new = jnp.where(curvature <= 0, 0, (residual**2).sum())
        following = residual + new / square * direction
        return x + length * direction, residual, following, new, steps + 1

    carry = x, residual, residual, (residual**2).sum(), jnp.int32(0)
    x, *_ = while_loop(
        lambda carry: (carry[3] > jnp.square(rtol)) & (carry[4] < max_steps),
        step,
        carry,
    )
    return size * x


def largest_eigenvalue(
    matvec_fn: Callable[[Array], Array],
    guess: Array,
    *,
    rtol: float = 1e-3,
    max_steps: int = 50,
) -> tuple[Array, Array]:
    """Power iteration: returns an estimate from below, and its vector.

    It ends when a step raises the estimate by less than `rtol`. `guess` may be 0.
    """
    # Without this admixture a guess that is another eigenvector would stay one.
    mixed = jnp.sin(jnp.arange(1, guess.size + 1, dtype=guess.dtype) ** 1.5)
    vector = _ratio(guess, safe_norm(guess)) + 0.1 * _ratio(mixed, safe_norm(mixed))

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        product = matvec_fn(carry[0])
        value = safe_norm(product)
        return _ratio(product, value), value, carry[1], carry[3] + 1

    def rising(carry: tuple[Array, ...]) -> Array:
        _, value, previous, steps = carry
        return (steps == 0) | (value > (1 + rtol) * previous) & (steps < max_steps)

    zero = jnp.zeros((), guess.dtype)
    carry = _ratio(vector, safe_norm(vector)), zero, zero, jnp.int32(0)
    vector, value, *_ = while_loop(rising, step, carry)
    return value, vector
