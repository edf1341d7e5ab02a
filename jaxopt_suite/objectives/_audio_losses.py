"""Distances between sounds: by one scattering path, by all, and by spectrograms."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.objectives._scattering import JTFS, modulus

_KNEE = 1e-3  # where the logarithm takes over


def _signals(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    x, y = checks.real_array("x", x), checks.real_array("y", y)
    checks.shape("x", x, ..., "num_samples")
    checks.shape("y", y, *x.shape, because="to match x")
    dtype = checks.float_dtype(x, y)
    return jnp.asarray(x, dtype), jnp.asarray(y, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _distance(
    first: Array, second: Array, axes: int, squared: bool, log: bool
) -> Array:
    if log:  # rounding can leave a coefficient just below 0
        first, second = (jnp.log1p(jnp.maximum(z, 0) / _KNEE) for z in (first, second))
    gap, inner = first - second, tuple(range(-axes, 0))
    return ((gap**2).sum(inner) if squared else safe_norm(gap, inner)).mean()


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


@functools.partial(jax.jit, static_argnums=2)
def _stft_loss(x: Array, y: Array, sizes: tuple[int, ...]) -> Array:
    def at(size: int) -> Array:
        a, b = _spectrogram(x, size), _spectrogram(y, size)
        return (abs(a - b) + abs(jnp.log(a + _KNEE) - jnp.log(b + _KNEE))).mean()

    return jnp.array([at(size) for size in sizes]).mean()
