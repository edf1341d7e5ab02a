"""OmniPortrait's second stage: sampling that pulls features towards a reference's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import maximum, safe_norm
from jaxopt_suite.editing._alignment import cosines
from jaxopt_suite.editing._pivot import check_mask, check_schedule, noised, on_grid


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


def _check_image(name: str, value: Any, channels: int | str = "channels") -> Array:
    image = checks.real_array(name, value)
    checks.shape(name, image, "height", "width", channels)
    if image.dtype == np.uint8:
        raise TypeError(
            f"{name} must be floats in the denoiser's range, such as "
            "image / 127.5 - 1, got uint8."
        )
    return image


def _score(
    features: Array, known: Array, region: Array, mask: Array, window: Any
) -> Array:
    def cells(mask: Array, x: Array) -> tuple[Array, Array]:
        """Returns who is inside, and each cell's place from the mask's centre."""
        cover = on_grid(mask, x.shape).ravel()
        places = jnp.indices(x.shape[:2], jnp.float32).reshape(2, -1).T
        centre = cover @ places / jnp.maximum(cover.sum(), 1e-6)
        return (cover >= 0.5 * cover.max()) & (cover > 0), places - centre

    (inside, here), (wanted, there) = cells(region, features), cells(mask, known)
    allowed = wanted[:, None] & inside
    if window is not None:
        allowed &= abs(there[:, None] - here).max(2) < window + 0.5
    table = cosines(*(x.reshape(-1, x.shape[2]) for x in (known, features)))
    matched = allowed.any(1)
    total = jnp.where(matched, maximum(jnp.where(allowed, table, -2), 1), 0).sum()
    return total / jnp.maximum(matched.sum(), 1).astype(total.dtype)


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
    x = checks.real_array("features", features)
    known = checks.real_array("reference_features", reference_features)
    checks.shape("features", x, "h", "w", "channels")
    checks.shape("reference_features", known, "h", "w", x.shape[2])
    dtype = checks.float_dtype(x, known)
    window = None if window is None else checks.scalar("window", window)
    masks = check_mask("region", region), check_mask("mask", mask)
    return _jitted_score(
        jnp.asarray(x, dtype), jnp.asarray(known, dtype), *masks, window
    )


_jitted_score = jax.jit(_score)


def _inverse_score(score: Array) -> Array:
    return 1 / jnp.maximum(1 + score, 1e-3)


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
        alphas_cumprod: The share of the image's variance that is left at each step.
        timesteps: Static, falling integers. After the last comes the clean image.
        cond: The denoiser's condition.
        uncond: Its empty condition, if there is a `guidance_scale`.
        guidance_scale: w of classifier-free guidance, `eps_u + w (eps_c - eps_u)`.
        strength: The added term's size, as a share of that of eps in the region. Too
            much gives coloured speckles, and fewer steps bear less.
        relative: If false, `strength` is the paper's p, which differs between models.
        guide_below: Guides the steps up to this share of the whole schedule.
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
    shares = check_schedule(alphas_cumprod)
    dtype = checks.float_dtype(z)
    steps = checks.concrete(checks.integer_array("timesteps", timesteps))
    if (
        steps is None
        or steps.ndim != 1
        or not steps.size
        or (np.diff(np.r_[len(shares), steps, -1]) >= 0).any()
    ):
        raise ValueError(
            f"timesteps must be static, and fall from below {len(shares)} to 0 or "
            f"more, got {timesteps}."
        )
    if isinstance(references, Reference) or not isinstance(references, Sequence):
        raise TypeError(
            f"references must be a list, got a {type(references).__name__}."
        )
    checked = []
    for i, x in enumerate(references):
        name = f"references[{i}]"
        checks.instance(name, x, Reference, "a Reference")
        image = jnp.asarray(_check_image(f"{name}.image", x.image, z.shape[2]), dtype)
        masks = (
            check_mask(f"{name}.mask", x.mask),
            check_mask(f"{name}.region", x.region),
        )
        checked.append(Reference(image, *masks))
    if isinstance(reference_step, str):
        checks.choice("reference_step", reference_step, ("current",))
    else:
        reference_step = checks.count("reference_step", reference_step)
        checks.in_range("reference_step", reference_step, 0, len(shares))
    if uncond is not None and guidance_scale is None:
        raise ValueError("guidance_scale must be given with uncond, got None.")
    checks.instance("guide_below", guide_below, int | float, "a static number")
    checks.in_range("guide_below", guide_below, 0, 1, "[]")
    highest = guide_below * len(shares)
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
    arrays = jnp.asarray(z, dtype), jnp.asarray(shares, dtype), jnp.asarray(steps)
    return _sample(denoiser, *arrays, checked, cond, uncond, settings, checks.key(key))


@eqx.filter_jit
def _sample(
    denoiser: Any,
    z: Array,
    shares: Array,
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
            found.append(predict(noised(x.image, shares[t], noise), t)[1])
            checks.shape("the features from denoiser", found[-1], "h", "w", "channels")
        return found

    current = settings.reference_step == "current"
    fixed = [] if current else features_at(jnp.asarray(settings.reference_step))

    def guided(z: Array, t: Array) -> tuple[Array, Array]:
        def features_fn(z: Array) -> tuple[Array, Array]:
            eps, features = predict(z, t)
            return features, eps

        features, pull_back, eps = jax.vjp(features_fn, z, has_aux=True)
        push, free = jnp.zeros_like(z), jnp.ones_like(z[..., :1])
        for x, known in zip(
            references, features_at(t) if current else fixed, strict=True
        ):

            def energy(
                features: Array, x: Reference = x, known: Array = known
            ) -> Array:
                score = _score(features, known, x.region, x.mask, settings.window)
                return settings.energy_fn(score)

            region = free * on_grid(x.region, z.shape)[..., None].astype(z.dtype)
            free -= region
            grad = pull_back(jax.grad(energy)(features))[0]
            if settings.relative:
                size = safe_norm(region * grad)
                grad = grad / jnp.where(size == 0, 1, size) * safe_norm(region * eps)
            push += region * grad if settings.masked else grad
        return eps, settings.strength * push

    def advance(z: Array, step: tuple[Array, Array], guide: bool) -> tuple[Array, None]:
        t, following = step
        eps, push = guided(z, t) if guide else (predict(z, t)[0], 0)
        if settings.guidance_scale is not None:
            plain = denoiser(z, t, uncond)[0]
            eps = plain + settings.guidance_scale * (eps - plain)
        eps += push
        signal, spread = jnp.sqrt(shares[t]), jnp.sqrt(1 - shares[t])
        clean = (z - spread * eps) / signal
        if settings.clip is not None:
            clean = jnp.clip(clean, -settings.clip, settings.clip)
            eps = (z - signal * clean) / jnp.where(spread > 0, spread, 1)
        return noised(clean, following, eps).astype(z.dtype), None

    given = denoiser, shares, references, cond, uncond, settings, key
    z = vary_like(z, eqx.filter(given, eqx.is_array))
    following = jnp.append(shares[steps[1:]], jnp.ones(1, z.dtype))
    # Two loops, since under vmap a branch would cost the guidance at every step.
    first = settings.unguided
    for part, guide in (slice(first), False), (slice(first, None), True):
        if len(steps[part]):
            step_fn = functools.partial(advance, guide=guide)
            z = lax.scan(step_fn, z, (steps[part], following[part]))[0]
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
    share = jnp.asarray(
        checks.scalar("alpha_cumprod", alpha_cumprod, 0, 1, "[]"), dtype
    )
    blur = checks.count("blur", blur, 1)
    return _coarse(jnp.asarray(draft, dtype), share, checks.key(key), blur)


@eqx.filter_jit
def _coarse(draft: Array, share: Array, key: Array, blur: int) -> Array:
    h, w, channels = draft.shape
    small = jax.image.resize(draft, (-(-h // blur), -(-w // blur), channels), "linear")
    noise = jax.random.normal(key, draft.shape, draft.dtype)
    return noised(jax.image.resize(small, draft.shape, "linear"), share, noise)
