"""OmniPortrait's first stage: a reference's embedding, and where it belongs."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, stop_gradient


def on_grid(mask: Array, grid: tuple[int, ...]) -> Array:
    """Resizes a mask (height, width) to the share of each cell that it covers.

    An entry above 1, such as an image file's 255, counts as 1.
    """
    (h, w), (m, n) = mask.shape, grid[:2]
    fine = (
        jnp.clip(mask.astype(jnp.float32), 0, 1)
        .repeat(math.lcm(h, m) // h, 0)
        .repeat(math.lcm(w, n) // w, 1)
    )
    return fine.reshape(m, -1, n, fine.shape[1] // n).mean((1, 3))


def check_mask(name: str, value: Any) -> Array:
    """Accepts a mask at any resolution."""
    mask = checks.real_array(name, value)
    checks.shape(name, mask, "height", "width")
    return mask


def check_schedule(value: Any) -> Array:
    """Accepts `alphas_cumprod`, and refuses one that rises, as the betas do."""
    shares = checks.real_array("alphas_cumprod", value)
    checks.shape("alphas_cumprod", shares, "steps")
    known = checks.concrete(shares)
    if known is not None and known.size and known[-1] > known[0]:
        raise ValueError(
            f"alphas_cumprod must fall, as cumprod(1 - betas) does, got {known[0]:g} "
            f"first and {known[-1]:g} last."
        )
    return shares


def noised(image: Array, share: Array, noise: Array) -> Array:
    """Returns the image at the step that leaves this share of its variance."""
    return jnp.sqrt(share) * image + jnp.sqrt(1 - share) * noise


class PivotEncoder(eqx.Module):
    """Turns a reference image and the subject's word into a stand-in for that word.

    It joins the two embeddings, and applies a linear map that starts as the identity on
    the word's, so training begins from what the frozen denoiser knows.

    Args:
        encoder: Maps one image to a vector. Its weights are trained too.
        feature_size: The length of that vector.
        word_size: The length of a word's embedding.
        key: Draws the linear map's part for the image.
    """

    encoder: Callable[[Array], Array]
    weight: Array
    bias: Array

    def __init__(
        self,
        encoder: Callable[[Array], Array],
        feature_size: int,
        word_size: int,
        *,
        key: Array,
    ) -> None:
        checks.function("encoder", encoder)
        feature_size = checks.count("feature_size", feature_size, 1)
        word_size = checks.count("word_size", word_size, 1)
        small = jax.random.normal(checks.key(key), (word_size, feature_size), "f4")
        small *= 0.1 * feature_size**-0.5
        self.encoder = encoder
        self.weight = jnp.hstack([small, jnp.eye(word_size, dtype="f4")])
        self.bias = jnp.zeros(word_size, "f4")

    def __call__(self, image: Array, word: Array, *, key: Any = None) -> Array:
        """Returns the embedding that replaces `word`."""
        seen, size = self.encoder(image), len(self.bias)
        checks.shape("word", word, size)
        checks.shape("the result of encoder", seen, self.weight.shape[1] - size)
        return self.weight @ jnp.concatenate([seen, word]) + self.bias


def pivot_loss(
    denoiser: Callable[..., tuple[Array, Array]],
    cond: Any,
    image: ArrayLike,
    mask: ArrayLike,
    alphas_cumprod: ArrayLike,
    *,
    localization_weight: ArrayLike = 0.002,
    key: Array,
) -> Array:
    """Returns one image's denoising loss plus the localization loss, at a random step.

    The second is the mean of `(attention - mask)^2`. The denoiser is frozen: gradients
    reach `cond` alone. From "OmniPortrait: Fine-Grained Personalized Portrait Synthesis
    via Pivotal Optimization" (OpenReview DVmR3Ij0ap).

    Args:
        denoiser: `denoiser(z, t, cond)` returns the noise, and the subject token's
            cross-attention map (h, w) with values from 0 to 1.
        cond: The condition, with the output of a `PivotEncoder` as the subject's token.
        image: Shape (height, width, channels).
        mask: Where the subject is. It is resized to the attention's grid.
        alphas_cumprod: The share of the image's variance that is left at each step.
        localization_weight: Multiplies the second term.
        key: Draws the step and the noise.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> def denoiser(z, t, cond):
        ...     return z, cond * jnp.ones((1, 1))
        >>> loss = editing.pivot_loss(
        ...     denoiser, 0.5, jnp.ones((2, 2, 1)), jnp.ones((2, 2)), [0.0],
        ...     localization_weight=1.0, key=jax.random.key(0),
        ... )
        >>> float(loss)
        0.25
    """
    checks.function("denoiser", denoiser)
    image, mask = checks.real_array("image", image), check_mask("mask", mask)
    shares = check_schedule(alphas_cumprod)
    checks.shape("image", image, "height", "width", "channels")
    weight = checks.scalar("localization_weight", localization_weight)
    dtype = checks.float_dtype(image)
    image, shares, weight = (jnp.asarray(x, dtype) for x in (image, shares, weight))
    return _pivot_loss(denoiser, cond, image, mask, shares, weight, checks.key(key))


@eqx.filter_jit
def _pivot_loss(
    denoiser: Any,
    cond: Any,
    image: Array,
    mask: Array,
    shares: Array,
    weight: Array,
    key: Array,
) -> Array:
    first, second = jax.random.split(key)
    t = jax.random.randint(first, (), 0, len(shares))
    noise = jax.random.normal(second, image.shape, image.dtype)
    eps, attention = stop_gradient(denoiser)(noised(image, shares[t], noise), t, cond)
    checks.shape("the noise from denoiser", eps, *image.shape)
    checks.shape("the attention from denoiser", attention, "h", "w")
    misplaced = jnp.mean((attention - on_grid(mask, attention.shape)) ** 2)
    return jnp.mean((eps - noise) ** 2) + weight * misplaced


def region_masks(
    cross_attention: ArrayLike,
    self_attention: ArrayLike,
    *,
    num_steps: int = 3,
    threshold: ArrayLike = 0.5,
) -> Array:
    """Returns where each subject is, from the denoiser's attention.

    Each map is scaled to run from 0 to 1, squared and spread by the self-attention,
    some times over, and then cut at the threshold. A cell that several subjects claim
    goes to the strongest cross-attention. A map that is flat or not finite claims
    nothing.

    Args:
        cross_attention: Shape (h, w), or (subjects, h, w).
        self_attention: Shape (h w, h w), with a row for each query.
        num_steps: How often the map is spread.
        threshold: From 0 to 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> editing.region_masks(jnp.array([[0.1, 0.9]]), jnp.eye(2))
        Array([[False,  True]], dtype=bool)
    """
    cross = checks.real_array("cross_attention", cross_attention)
    spread = checks.real_array("self_attention", self_attention)
    checks.shape("cross_attention", cross, *["subjects"] * (cross.ndim > 2), "h", "w")
    cells = math.prod(cross.shape[-2:])
    checks.shape("self_attention", spread, cells, cells, because="for that grid")
    threshold = checks.scalar("threshold", threshold, 0, 1)
    return _region_masks(cross, spread, threshold, checks.count("num_steps", num_steps))


@eqx.filter_jit
def _region_masks(cross: Array, spread: Array, threshold: Array, count: int) -> Array:
    def scaled(x: Array) -> Array:
        x -= x.min(1, keepdims=True)
        top = x.max(1, keepdims=True)
        return x / jnp.where(top > 0, top, 1)

    maps = first = cross.reshape(-1, len(spread)).astype(checks.float_dtype(cross))
    for _ in range(count):
        maps = scaled(maps) ** 2 @ spread.T
    claims = scaled(maps) > threshold
    winner = jnp.where(claims, first, -jnp.inf).argmax(0)
    return (claims & (winner == jnp.arange(len(maps))[:, None])).reshape(cross.shape)
