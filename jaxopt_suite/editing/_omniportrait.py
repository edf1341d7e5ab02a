"""OmniPortrait: a coarse likeness from a trained pivot, refined by guidance.

"OmniPortrait: Fine-Grained Personalized Portrait Synthesis via Pivotal Optimization",
OpenReview DVmR3Ij0ap.

First `pivot_loss` trains an encoder whose output stands in for the subject's word. Then
each late step of DDIM compares the denoiser's features F with the reference's,

    S = mean over the reference's cells i of max_j cos(F_ref[i], F[j]),
    eps <- eps + strength * region * grad_z(1 / (1 + S)).

Those are `_score` and `_guide`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checkpoint, checks, per_device, scan, stop_gradient
from jaxopt_suite._numerics import cosines, matmul, maximum, safe_norm

_LEAST_DIVISOR = 1e-3  # keeps the energy finite at a score of -1
_CELLS_AT_ONCE = 1024  # of a reference, each against all cells of the image


class Reference(NamedTuple):
    """One identity. Masks are (height, width) at any resolution, and 1 or more inside.

    A cell of the features is inside a mask if it is covered at least half as much as
    the best covered one, so a thin or a soft mask still selects some.

    Attributes:
        image: Shows it, in the denoiser's own space and range.
        mask: Where it is in `image`.
        region: Where it should be in the new image, such as one of `region_masks`.
    """

    image: Any
    mask: Any
    region: Any


class _Settings(NamedTuple):
    strength: Array
    guidance_scale: Array | None
    window: Array | None
    clip: Array | None
    reference_step: int | str
    relative: bool
    masked: bool
    energy_fn: Callable[[Array], Array]
    unguided: int


def _guide(
    predict_fn: Callable[[Array], tuple[Array, Array]],
    z: Array,
    references: list[Reference],
    known: list[Array],
    settings: _Settings,
) -> tuple[Array, Array]:
    """Returns the predicted noise, and what guidance by the `known` features adds."""

    def energy(features: Array, reference: Reference, wanted: Array) -> Array:
        masks = reference.region, reference.mask
        return settings.energy_fn(_score(features, wanted, *masks, settings.window))

    def features_fn(z: Array) -> tuple[Array, Array]:
        eps, features = predict_fn(z)
        return features, eps

    z = per_device(lambda z: (predict_fn(z), references, known, settings.window), z)
    features, pullback, eps = jax.vjp(features_fn, z, has_aux=True)
    correction, free = jnp.zeros_like(z), jnp.ones_like(z[..., :1])
    for x, wanted in zip(references, known, strict=True):
        region = free * on_grid(x.region, z.shape)[..., None].astype(z.dtype)
        free -= region
        (grad,) = pullback(jax.grad(energy)(features, x, wanted))
        if settings.relative:
            size = safe_norm(region * grad)
            grad = grad / jnp.where(size == 0, 1, size) * safe_norm(region * eps)
        correction += region * grad if settings.masked else grad
    return eps, settings.strength * correction


def _score(
    features: Array, known: Array, region: Array, mask: Array, window: Any
) -> Array:
    def cells(mask: Array, x: Array) -> tuple[Array, Array]:
        """Returns the cells inside, and each cell's place from the mask's centre."""
        cover = on_grid(mask, x.shape).ravel()
        places = jnp.indices(x.shape[:2], jnp.float32).reshape(2, -1).T
        centre = cover @ places / jnp.maximum(cover.sum(), 1e-6)
        return (cover >= 0.5 * cover.max()) & (cover > 0), places - centre

    (inside, here), (wanted, there) = cells(region, features), cells(mask, known)
    known, features = (x.reshape(-1, x.shape[2]) for x in (known, features))

    def best_match(cell: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        feature, is_wanted, place = cell
        allowed = is_wanted & inside
        if window is not None:
            allowed &= abs(place - here).max(1) < window + 0.5
        row = cosines(feature[None], features)[0]
        return maximum(jnp.where(allowed, row, -2), 0), allowed.any()

    best, matched = lax.map(
        checkpoint(best_match), (known, wanted, there), batch_size=_CELLS_AT_ONCE
    )
    total = jnp.where(matched, best, 0).sum()
    return total / jnp.maximum(matched.sum(), 1).astype(total.dtype)


_jitted_score = jax.jit(_score)


def _check_image(name: str, value: Any, channels: int | str = "channels") -> Array:
    image = checks.shaped(name, value, "height", "width", channels)
    if image.dtype == np.uint8:
        raise TypeError(
            f"{name} must be floats in the denoiser's range, such as "
            "image / 127.5 - 1, got uint8."
        )
    return image


def _check_timesteps(timesteps: Any, size: int) -> np.ndarray:
    steps = checks.concrete(checks.integer_array("timesteps", timesteps))
    if (
        steps is None
        or steps.ndim != 1
        or not steps.size
        or (np.diff(np.r_[size, steps, -1]) >= 0).any()
    ):
        raise ValueError(
            f"timesteps must be static, and fall from below {size} to 0 or "
            f"more, got {timesteps}."
        )
    return steps


def _check_references(references: Any, channels: int, dtype: Any) -> list[Reference]:
    if isinstance(references, Reference) or not isinstance(references, Sequence):
        raise TypeError(
            f"references must be a list, got a {type(references).__name__}."
        )
    checked = []
    for i, x in enumerate(references):
        name = f"references[{i}]"
        checks.instance(name, x, Reference, "a Reference")
        image = jnp.asarray(_check_image(f"{name}.image", x.image, channels), dtype)
        mask = check_mask(f"{name}.mask", x.mask)
        checked.append(Reference(image, mask, check_mask(f"{name}.region", x.region)))
    return checked


def feature_match_score(
    features: ArrayLike,
    reference_features: ArrayLike,
    region: ArrayLike,
    mask: ArrayLike,
    *,
    window: ArrayLike | None = None,
) -> Array:
    """Returns the mean cosine of each reference cell with its best match in a region.

    It is 0 if a mask is empty. It can rise while the pixels get no closer, so do not
    judge guidance by it.

    Args:
        features: Of the new image, shape (h, w, channels).
        reference_features: Shape (h', w', channels).
        region: Where matches may lie in the new image, at any resolution.
        mask: The reference's cells to match, at any resolution.
        window: Limits a match to this many cells around its expected place, with the
            centres of the two masks laid on each other.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> x, everywhere = jnp.eye(2)[None], jnp.ones((1, 1))
        >>> float(editing.feature_match_score(x, x[:, ::-1], everywhere, everywhere))
        1.0
    """
    x, known = checks.floats(features=features, reference_features=reference_features)
    checks.shape("features", x, "h", "w", "channels")
    checks.shape("reference_features", known, "h", "w", x.shape[2])
    window = None if window is None else checks.scalar("window", window)
    masks = check_mask("region", region), check_mask("mask", mask)
    return _jitted_score(x, known, *masks, window)


def _inverse_score(score: Array) -> Array:
    return 1 / jnp.maximum(1 + score, _LEAST_DIVISOR)


def pivotal_sample(
    denoiser: Callable[..., tuple[Array, Array]],
    start: ArrayLike,
    references: Sequence[Reference],
    alphas_cumprod: ArrayLike,
    timesteps: ArrayLike,
    *,
    cond: Any = None,
    uncond: Any = None,
    guidance_scale: ArrayLike | None = None,
    strength: ArrayLike = 1.0,
    relative: bool = True,
    guide_below: float = 0.6,
    reference_step: int | str = "current",
    window: ArrayLike | None = None,
    mask_gradient: bool = True,
    energy_fn: Callable[[Array], Array] = _inverse_score,
    clip: ArrayLike | None = 1.0,
    key: Array,
) -> Array:
    """Samples one image by DDIM, and guides some regions towards their references.

    With S the `feature_match_score` of a reference, each late step takes the noise::

        eps + strength * region * grad(1 / (1 + S))

    summed over the references; where regions overlap, the first wins. From
    "OmniPortrait: Fine-Grained Personalized Portrait Synthesis via Pivotal
    Optimization" (OpenReview DVmR3Ij0ap). It refines a likeness that `cond` or `start`
    must already give.

    Args:
        denoiser: `denoiser(z, t, cond)` returns the noise and features (h, w,
            channels), and is differentiable in z. Pass a module, so that its weights
            are traced.
        start: The image at `timesteps[0]`, (height, width, channels): noise, or a
            `coarse_pivot`.
        references: A list of `Reference`. With none, this is plain DDIM.
        alphas_cumprod: The fraction of the image's variance that is left at each step.
        timesteps: Static, falling integers. After the last comes the clean image.
        cond: The denoiser's condition.
        uncond: Its empty condition, if there is a `guidance_scale`.
        guidance_scale: w of classifier-free guidance, `eps_u + w (eps_c - eps_u)`.
        strength: The added term's size, as a fraction of that of eps in the region. Too
            much gives coloured speckles, the sooner with fewer steps.
        relative: If false, `strength` is the paper's p, which differs between models.
        guide_below: Guides the steps up to this fraction of the whole schedule.
        reference_step: The step to which a reference is noised for its features, or
            "current" for each step's own, which costs one more call.
        window: As for `feature_match_score`.
        mask_gradient: Whether the gradient is confined to the region.
        energy_fn: A function of S to descend, in place of `1 / (1 + S)`.
        clip: The bound on each estimate of the clean image, or None for a latent model.
        key: Draws the references' noise.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> def denoiser(z, t, cond):  # exact, if every image is 0.5
        ...     return (z - 0.6 * 0.5) / 0.8, z
        >>> image = editing.pivotal_sample(
        ...     denoiser, jnp.ones((1, 1, 1)), [], [0.36], [0], key=jax.random.key(0)
        ... )
        >>> round(image.item(), 3)
        0.5
    """
    checks.function("denoiser", denoiser)
    checks.function("energy_fn", energy_fn)
    z = _check_image("start", start)
    alphas = check_schedule(alphas_cumprod)
    dtype = checks.float_dtype(z)
    steps = _check_timesteps(timesteps, len(alphas))
    checked = _check_references(references, z.shape[2], dtype)
    if isinstance(reference_step, str):
        checks.choice("reference_step", reference_step, ("current",))
    else:
        reference_step = checks.count("reference_step", reference_step)
        checks.in_range("reference_step", reference_step, 0, len(alphas))
    if uncond is not None and guidance_scale is None:
        raise ValueError("guidance_scale must be given with uncond, got None.")
    checks.instance("guide_below", guide_below, int | float, "a static number")
    checks.in_range("guide_below", guide_below, 0, 1, "[]")
    highest = guide_below * len(alphas)
    if checked and steps[-1] > highest > 0:
        raise ValueError(
            f"timesteps must reach {highest:g}, where guide_below starts the guidance, "
            f"got {steps[-1]} last."
        )

    def optional(name: str, value: Any) -> Array | None:
        return None if value is None else jnp.asarray(checks.scalar(name, value), dtype)

    settings = _Settings(
        jnp.asarray(checks.scalar("strength", strength), dtype),
        optional("guidance_scale", guidance_scale),
        optional("window", window),
        optional("clip", clip),
        reference_step,
        checks.flag("relative", relative),
        checks.flag("mask_gradient", mask_gradient),
        energy_fn,
        int((steps > highest).sum()) if checked else len(steps),
    )
    arrays = jnp.asarray(z, dtype), jnp.asarray(alphas, dtype), jnp.asarray(steps)
    return _sample(denoiser, *arrays, checked, cond, uncond, settings, checks.key(key))


@eqx.filter_jit
def _sample(
    denoiser: Any,
    z: Array,
    alphas: Array,
    steps: Array,
    references: list[Reference],
    cond: Any,
    uncond: Any,
    settings: _Settings,
    key: Array,
) -> Array:
    def predict(z: Array, t: Array) -> tuple[Array, Array]:
        found = denoiser(z, t, cond)
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise TypeError(
                f"denoiser must return a pair (noise, features), got {found!r:.60}."
            )
        eps, features = found
        checks.shape("the noise from denoiser", eps, *z.shape)
        return eps, features

    def features_at(t: Any) -> list[Array]:
        found = []
        for i, x in enumerate(references):
            noise = jax.random.normal(
                jax.random.fold_in(key, i), x.image.shape, z.dtype
            )
            _, features = predict(noised(x.image, alphas[t], noise), t)
            checks.shape("the features from denoiser", features, "h", "w", "channels")
            found.append(features)
        return found

    current = settings.reference_step == "current"
    fixed = [] if current else features_at(jnp.asarray(settings.reference_step))

    def advance(z: Array, step: tuple[Array, Array], guide: bool) -> tuple[Array, None]:
        t, following = step
        if guide:
            known = features_at(t) if current else fixed
            eps, correction = _guide(
                lambda z: predict(z, t), z, references, known, settings
            )
        else:
            (eps, _), correction = predict(z, t), 0
        if settings.guidance_scale is not None:
            plain, _ = denoiser(z, t, uncond)
            eps = plain + settings.guidance_scale * (eps - plain)
        eps += correction
        signal, sigma = jnp.sqrt(alphas[t]), jnp.sqrt(1 - alphas[t])
        clean = (z - sigma * eps) / signal
        if settings.clip is not None:
            clean = jnp.clip(clean, -settings.clip, settings.clip)
            eps = (z - signal * clean) / jnp.where(sigma > 0, sigma, 1)
        return noised(clean, following, eps).astype(z.dtype), None

    following = jnp.append(alphas[steps[1:]], jnp.ones(1, z.dtype))
    # Two loops, since under vmap a branch would cost the guidance at every step.
    first = settings.unguided
    for part, guide in (slice(first), False), (slice(first, None), True):
        if len(steps[part]):
            step_fn = functools.partial(advance, guide=guide)
            z, _ = scan(step_fn, z, (steps[part], following[part]))
    return z


def coarse_pivot(
    draft: ArrayLike, alpha_cumprod: ArrayLike, *, blur: int = 4, key: Array
) -> Array:
    """Blurs and noises a draft, as a start for a model that has no `PivotEncoder`.

    This is SDEdit (ICLR 2022), not a part of OmniPortrait.

    Args:
        draft: An image (height, width, channels) with each reference pasted in place.
        alpha_cumprod: The schedule's entry for the first of the sampler's timesteps.
        blur: The factor by which the resolution is lowered.
        key: Draws the noise.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxopt_suite import editing
        >>> draft = jnp.eye(2)[..., None]
        >>> editing.coarse_pivot(draft, 1.0, blur=2, key=jax.random.key(0)).ravel()
        Array([0.5, 0.5, 0.5, 0.5], dtype=float32)
    """
    draft = _check_image("draft", draft)
    dtype = checks.float_dtype(draft)
    alpha = jnp.asarray(
        checks.scalar("alpha_cumprod", alpha_cumprod, 0, 1, "[]"), dtype
    )
    blur = checks.count("blur", blur, 1)
    return _coarse(jnp.asarray(draft, dtype), alpha, checks.key(key), blur)


@eqx.filter_jit
def _coarse(draft: Array, alpha: Array, key: Array, blur: int) -> Array:
    h, w, channels = draft.shape
    small = jax.image.resize(draft, (-(-h // blur), -(-w // blur), channels), "linear")
    noise = jax.random.normal(key, draft.shape, draft.dtype)
    return noised(jax.image.resize(small, draft.shape, "linear"), alpha, noise)


def on_grid(mask: Array, grid: tuple[int, ...]) -> Array:
    """Resizes a mask (height, width) to the fraction of each cell that it covers.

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
    return checks.shaped(name, value, "height", "width")


def check_schedule(value: Any) -> Array:
    """Accepts `alphas_cumprod`, and refuses one that rises, as the betas do."""
    alphas = checks.shaped("alphas_cumprod", value, "steps")
    known = checks.concrete(alphas)
    if known is not None and known.size and known[-1] > known[0]:
        raise ValueError(
            f"alphas_cumprod must fall, as cumprod(1 - betas) does, got {known[0]:g} "
            f"first and {known[-1]:g} last."
        )
    return alphas


def noised(image: Array, alpha: Array, noise: Array) -> Array:
    """Returns the image at the step whose `alphas_cumprod` is alpha."""
    return jnp.sqrt(alpha) * image + jnp.sqrt(1 - alpha) * noise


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
        alphas_cumprod: The fraction of the image's variance that is left at each step.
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
    image = checks.shaped("image", image, "height", "width", "channels")
    mask, alphas = check_mask("mask", mask), check_schedule(alphas_cumprod)
    weight = checks.scalar("localization_weight", localization_weight)
    dtype = checks.float_dtype(image)
    image, alphas, weight = (jnp.asarray(x, dtype) for x in (image, alphas, weight))
    return _pivot_loss(denoiser, cond, image, mask, alphas, weight, checks.key(key))


@eqx.filter_jit
def _pivot_loss(
    denoiser: Any,
    cond: Any,
    image: Array,
    mask: Array,
    alphas: Array,
    weight: Array,
    key: Array,
) -> Array:
    first, second = jax.random.split(key)
    t = jax.random.randint(first, (), 0, len(alphas))
    noise = jax.random.normal(second, image.shape, image.dtype)
    eps, attention = stop_gradient(denoiser)(noised(image, alphas[t], noise), t, cond)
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
    checks.shape("cross_attention", cross, *["subjects"] * (cross.ndim > 2), "h", "w")
    cells = math.prod(cross.shape[-2:])
    spread = checks.shaped(
        "self_attention", self_attention, cells, cells, because="for that grid"
    )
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
        maps = matmul(scaled(maps) ** 2, spread.T)
    claims = scaled(maps) > threshold
    winner = jnp.where(claims, first, -jnp.inf).argmax(0)
    return (claims & (winner == jnp.arange(len(maps))[:, None])).reshape(cross.shape)
