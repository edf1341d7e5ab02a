"""SCRAPL: the distance of two sounds along one random path of a scattering transform.

"SCRAPL: Scattering Transform with Random Paths for Machine Learning", OpenReview
RuYwbd5xYa.

With P paths, and Z_p the coefficients of path p, a uniform p gives

    P |Z_p(x) - Z_p(y)|^2,    whose mean is the full loss sum_p |Z_p(x) - Z_p(y)|^2.

That is `scrapl_loss`, which by default takes the unsquared norm, as the authors do.
`theta_importance` is the paper's importance sampling of p. Its optimizers, P-Adam and
P-SAGA, are in `optimizers._scrapl`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    Progress,
    checks,
    filter_jit,
    fori_loop,
    jit,
    jvp,
    per_device,
    refuse_derivative,
)
from jaxopt_suite._numerics import safe_norm, unit
from jaxopt_suite.objectives._scrapl._scattering import JTFS, modulus

_KNEE = 1e-3  # where the logarithm takes over, as in the authors' code

_LEAST_CURVATURE = 1e-12  # relative to the largest, so that every path can be drawn


def scrapl_loss(
    jtfs: JTFS,
    x: ArrayLike,
    y: ArrayLike,
    path: ArrayLike,
    *,
    squared: bool = False,
    log: bool = False,
) -> Array:
    """Returns the distance of two sounds along one scattering path, as a batch's mean.

    Draw a new path for each step, uniformly or by `theta_importance`, and pass it on to
    `optimizers.scrapl` ("SCRAPL: Scattering Transform with Random Paths for Machine
    Learning"). Silence and equal sounds have finite gradients.

    Args:
        jtfs: The transform.
        x: Sounds, of shape `(..., num_samples)`.
        y: Their targets.
        path: One index for the whole batch, below `jtfs.num_paths`.
        squared: False gives the norm, as the authors train with. True gives its square
            times the number of paths, whose mean over all paths is `jtfs_loss`'s
            square.
        log: Whether to compare `log1p(coefficient / 1e-3)`, which suits drums.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> jtfs = objectives.JTFS(64, J=4, Q=(1, 1), J_fr=1, Q_fr=1)
        >>> x = np.sin(np.arange(64.0) ** 2)
        >>> float(objectives.scrapl_loss(jtfs, x, -x, 3))
        0.0
    """
    checks.instance("jtfs", jtfs, JTFS, "a JTFS")
    first, second = (jtfs.path(z, path) for z in _signals(x, y))
    found = _distance(
        first, second, 2, checks.flag("squared", squared), checks.flag("log", log)
    )
    return jtfs.num_paths * found if squared else found


@functools.partial(jit, static_argnums=(2, 3, 4))
def _distance(
    first: Array, second: Array, axes: int, squared: bool, log: bool
) -> Array:
    if log:  # rounding can leave a coefficient just below 0
        first, second = (jnp.log1p(jnp.maximum(z, 0) / _KNEE) for z in (first, second))
    gap, inner = first - second, tuple(range(-axes, 0))
    return ((gap**2).sum(inner) if squared else safe_norm(gap, inner)).mean()


def theta_importance(
    encoder: Callable[[Any], Array],
    loss_fn: Callable[[Array, Any, Array], Array],
    batch: Any,
    num_paths: int,
    *,
    key: Array,
    num_steps: int = 20,
    uniform_share: ArrayLike = 0.0,
    progress: bool = False,
) -> Array:
    """Returns a probability for each path, to draw from with `jax.random.choice`.

    For each output theta_u of the encoder and each path, it takes the loss's gradient
    in the weights through theta_u alone, and finds the largest eigenvalue, by
    magnitude, of that gradient's Jacobian. Each output then spreads an equal
    probability over the paths in proportion ("SCRAPL: Scattering Transform with Random
    Paths for Machine Learning"). Run it once, before training. It is not
    differentiable.

    Args:
        encoder: An Equinox model from one example to a vector theta.
        loss_fn: `loss_fn(theta, example, path)` synthesises from theta, with fixed
            noise, and returns that path's loss for one example.
        batch: Examples along the first axis: an array, or a pytree of them.
        num_paths: The number of paths.
        key: For the start of the power iteration.
        num_steps: Power iterations. They pass through the encoder alone.
        uniform_share: The fraction of probability that is spread evenly.
        progress: Whether to show a bar.

    Examples:
        >>> import equinox as eqx, jax, numpy as np
        >>> from jaxopt_suite import objectives
        >>> def loss_fn(theta, example, path):
        ...     return (1 + 2 * path) * theta @ theta
        >>> key = jax.random.key(0)
        >>> encoder, batch = eqx.nn.Linear(3, 1, key=key), np.eye(3)
        >>> found = objectives.theta_importance(encoder, loss_fn, batch, 2, key=key)
        >>> print(found.round(3))
        [0.25 0.75]
    """
    checks.function("encoder", encoder)
    checks.function("loss_fn", loss_fn)
    return _importance(
        *checks.parameters("encoder", encoder),
        loss_fn,
        jax.tree.map(lambda x: checks.real_array("batch", x), batch),
        checks.count("num_paths", num_paths, 1),
        checks.key(key),
        checks.count("num_steps", num_steps, 1),
        checks.scalar("uniform_share", uniform_share, 0, 1, "[]"),
        checks.flag("progress", progress),
    )


@filter_jit
def _importance(
    params: Any,
    rest: Any,
    loss_fn: Callable[..., Array],
    batch: Any,
    num_paths: int,
    key: Array,
    num_steps: int,
    uniform_share: Array,
    progress: bool,
) -> Array:
    params, batch = refuse_derivative(
        (params, batch), "theta_importance has no derivative."
    )
    weights, unravel = ravel_pytree(params)
    bar = Progress("theta_importance", num_paths, unit="path") if progress else None

    def encode(weights: Array) -> Array:
        return jax.vmap(eqx.combine(unravel(weights), rest))(batch)

    weights = per_device(lambda x: (encode(x), key), weights)
    theta = encode(weights)
    checks.shape("the batch of the encoder's results", theta, "examples", "outputs")
    start = jax.random.normal(key, weights.shape, weights.dtype)

    def curvatures(path: Array) -> Array:
        def twice(theta: Array, example: Any) -> tuple[Array, Array]:
            slope = jax.grad(
                lambda x: checks.objective("loss_fn", loss_fn(x, example, path))
            )(theta)
            return slope, slope

        # The loss enters by its quadratic model in theta, so it runs only here.
        hessians, slopes = jax.vmap(jax.jacfwd(twice, has_aux=True))(theta, batch)

        def largest(output: Array) -> Array:
            def gradient(weights: Array) -> Array:
                moved, pullback = jax.vjp(encode, weights)
                slope = slopes + (hessians * (moved - theta)[:, None]).sum(2)
                return pullback(output * slope / len(theta))[0]

            def step(_: Any, vector: Array) -> Array:
                _, product = jvp(gradient, weights, unit(vector, None))
                return product

            return safe_norm(fori_loop(0, num_steps, step, start))

        found = jax.vmap(largest)(jnp.eye(theta.shape[1], dtype=theta.dtype))
        if bar:
            bar.update(path + 1, found.max())
        return found

    found = lax.map(curvatures, jnp.arange(num_paths, dtype=jnp.int32))
    if bar:
        bar.close(jnp.asarray(num_paths), found.max())
    peak, mix = found.max(0), uniform_share.astype(found.dtype)
    found = jnp.maximum(found / jnp.where(peak == 0, 1, peak), _LEAST_CURVATURE)
    return (1 - mix) * (found / found.sum(0)).mean(1) + mix / num_paths


def _signals(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    x, y = checks.floats(x=x, y=y)
    checks.shape("x", x, ..., "num_samples")
    checks.shape("y", y, *x.shape, because="to match x")
    return x, y


def jtfs_loss(
    jtfs: JTFS, x: ArrayLike, y: ArrayLike, *, squared: bool = False, log: bool = False
) -> Array:
    """Returns the distance of two sounds over all scattering paths, as a batch's mean.

    Args:
        jtfs: The transform.
        x: Sounds, of shape `(..., num_samples)`.
        y: Their targets.
        squared: Whether to square the norm.
        log: As for `scrapl_loss`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> jtfs = objectives.JTFS(64, J=4, Q=(1, 1), J_fr=1, Q_fr=1)
        >>> x = np.sin(np.arange(64.0) ** 2)
        >>> float(objectives.jtfs_loss(jtfs, x, -x))
        0.0
    """
    checks.instance("jtfs", jtfs, JTFS, "a JTFS")
    first, second = map(jtfs, _signals(x, y))
    return _distance(
        first, second, 3, checks.flag("squared", squared), checks.flag("log", log)
    )


def multiscale_stft_loss(
    x: ArrayLike, y: ArrayLike, *, sizes: Sequence[int] = (64, 256, 1024)
) -> Array:
    """Returns the mean absolute difference of spectrograms, and of their logarithms.

    This is the usual baseline ("DDSP: Differentiable Digital Signal Processing", Engel
    et al.), averaged over Hann windows of several sizes that overlap by three quarters.
    It compares frame by frame, so it cannot match sounds that are shifted in time.

    Args:
        x: Sounds, of shape `(..., num_samples)`, with amplitudes of about 1.
        y: Their targets.
        sizes: The windows' lengths, as multiples of 4.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> x = np.sin(np.arange(64.0) ** 2)
        >>> float(objectives.multiscale_stft_loss(x, -x, sizes=[16]))
        0.0
    """
    checks.instance("sizes", sizes, Sequence, "a list of integers")
    sizes = tuple(checks.count("sizes", size, 4) for size in sizes)
    if not sizes or any(size % 4 for size in sizes):
        raise ValueError(f"sizes must hold multiples of 4, got {sizes}.")
    return _stft_loss(*_signals(x, y), sizes)


def _spectrogram(x: Array, size: int) -> Array:
    hop, x = size // 4, x.reshape(-1, x.shape[-1])
    blocks = jnp.pad(x, [(0, 0), (2 * hop, 2 * hop + -x.shape[1] % hop)]).reshape(
        len(x), -1, hop
    )
    frames = jnp.concatenate(
        [blocks[:, k : blocks.shape[1] - 3 + k] for k in range(4)], 2
    )
    spectrum = jnp.fft.rfft(
        frames * np.hanning(size + 1)[:-1].astype(x.dtype), norm="ortho"
    )
    return modulus(spectrum.real, spectrum.imag)


@functools.partial(jit, static_argnums=2)
def _stft_loss(x: Array, y: Array, sizes: tuple[int, ...]) -> Array:
    def at(size: int) -> Array:
        a, b = _spectrogram(x, size), _spectrogram(y, size)
        return (abs(a - b) + abs(jnp.log(a + _KNEE) - jnp.log(b + _KNEE))).mean()

    return jnp.array([at(size) for size in sizes]).mean()
