"""Total-variation denoising that keeps an image's row and column sums."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, detached, filter_jit, fori_loop, settings
from jaxopt_suite._kernels import Backend, Implementation, choose_implementation
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.manifolds._rim._method import Projection
from jaxopt_suite.manifolds._rim._sums import Sums


class _Denoiser(eqx.Module):
    """The method. Its settings are the arguments of `rim_denoise`."""

    impl: Implementation
    weight: settings.Real = settings.real()
    slack: settings.Real = settings.real()
    width: settings.Real = settings.positive()
    num_steps: int = settings.count()

    def _channel(self, image: Array) -> Array:
        valid = all_finite(image) & ~settings.invalid(self)
        image = jnp.where(valid, jnp.maximum(image, 0), 0)
        weight, slack, width = (
            jnp.where(valid, x, 1) for x in (self.weight, self.slack, self.width)
        )
        columns = image.sum(0)
        sums = Sums(image.sum(1), (1 - slack) * columns, (1 + slack) * columns)
        smoothness = 1 + 8 * weight / width
        momentum = (smoothness**0.5 - 1) / (smoothness**0.5 + 1)

        def gradient(x: Array) -> Array:
            total = x - image
            for axis in 0, 1:
                slopes = jnp.clip(jnp.diff(x, axis=axis) / width, -1, 1)
                total -= weight * jnp.diff(slopes, axis=axis, prepend=0, append=0)
            return total

        def step(_: Array, carry: tuple[Array, ...]) -> tuple[Array, Array, Array]:
            x, previous, w = carry
            y = x + momentum * (x - previous)
            projection = Projection(y - gradient(y) / smoothness, sums, self.impl)
            dual = projection.solve(w=w)
            return projection.matrix(dual), x, dual.w

        first = image, image, jnp.zeros_like(columns)
        x, _, _ = fori_loop(0, self.num_steps, step, first)
        return jnp.where(valid, x, jnp.nan)

    @filter_jit
    def __call__(self, image: Array) -> Array:
        channels = jnp.moveaxis(jnp.atleast_3d(image), 2, 0)
        smoothed = detached(
            lambda: lax.map(lambda x: self._channel(x), channels),
            refusal="rim_denoise has no derivative.",
        )
        return jnp.moveaxis(smoothed, 0, 2).reshape(image.shape)


def rim_denoise(
    image: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    slack: ArrayLike = 0.0,
    width: ArrayLike | None = None,
    num_steps: int = 100,
    backend: Backend = "auto",
) -> Array:
    """Smooths an image, and keeps the brightness of each row and column.

    With A the image, its negative pixels set to 0, accelerated projected gradient steps
    lower `norm(X - A)**2 / 2 + weight * TV(X)` over the `RIMManifold` with A's sums. TV
    adds up Huber's function of the differences between neighbours. The result has no
    derivative.

    Args:
        image: Of shape (height, width) or (height, width, channels). White is 255 in
            uint8, 65535 in uint16 and otherwise 1. The result is in the same units.
        weight: The strength of the smoothing, about the noise's deviation. By default
            it is 0.3 of white.
        slack: The fraction by which a column's sum may change.
        width: Differences below this count as squares, and larger ones by their size.
            By default it is 0.02 of white.
        num_steps: The number of steps. Each shrinks the error by about
            `1 - sqrt(width / (8 * weight))`.
        backend: As for `rim_projection`.

    Returns:
        The image. A channel with a NaN or an infinity is NaN.

    Examples:
        >>> from jaxopt_suite import manifolds
        >>> print(manifolds.rim_denoise([[0.6, 0.4], [0.4, 0.6]]).round(1))
        [[0.5 0.5]
         [0.5 0.5]]

    References:
        "Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv
        2503.20505.
    """
    image = checks.real_array("image", image)
    if image.ndim not in (2, 3) or image.size == 0:
        raise ValueError(
            "image must have shape (height, width) or (height, width, channels), and a "
            f"pixel, got shape {image.shape}."
        )
    dtype = checks.float_dtype(image)
    white = {"uint8": 255, "uint16": 65535}.get(image.dtype.name, 1)
    weight = 0.3 * white if weight is None else weight
    width = 0.02 * white if width is None else width
    denoiser = _Denoiser(
        choose_implementation(backend), weight, slack, width, num_steps
    )
    return settings.in_dtype(denoiser, dtype)(jnp.asarray(image, dtype))
