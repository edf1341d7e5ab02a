"""Both stages of pivotal optimization, on a small denoiser trained on digits.

A pivot encoder learns to describe a digit to the frozen denoiser, and its attention
says where the digit appears. Guidance then pulls that region towards an unseen
reference.
"""

import pathlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from _digit_denoiser import ALPHAS, ANY_DIGIT, WIDTH, Denoiser, place, pretrain, trainer
from _grids import save_grid
from jax import Array
from sklearn.datasets import load_digits

from jaxopt_suite import editing

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line

TIMESTEPS = np.arange(690, 0, -23)


class Encoder(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, digit: Array) -> Array:
        return self.mlp(digit.ravel())


def pivot_loss(
    pivot: editing.PivotEncoder,
    key: Array,
    model: Denoiser,
    digits: Array,
    weight: Array,
) -> Array:
    a, b, c = jax.random.split(key, 3)
    digit = jax.random.choice(a, digits)
    word = pivot(digit, model.weights["words"][ANY_DIGIT])
    image, mask, spot = place(digit, b)
    return editing.pivot_loss(
        model.attending,
        (word, spot),
        image,
        mask,
        ALPHAS[:700],
        localization_weight=weight,
        key=c,
    )


def attention(
    model: Denoiser, image: Array, cond: tuple, key: Array
) -> tuple[Array, ...]:
    z = editing.coarse_pivot(image, ALPHAS[200], blur=1, key=key)
    return model.inspect(z, jnp.asarray(200), cond)[2:]


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0, 0))
def overlap(model: Denoiser, word: Array, digit: Array, key: Array) -> Array:
    """Returns the soft intersection over union of the attention and the true mask."""
    image, mask, spot = place(digit, key)
    cross, mask = attention(model, image, (word, spot), key)[0], mask[::4, ::4]
    return jnp.minimum(cross, mask).sum() / jnp.maximum(cross, mask).sum()


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0, 0))
def sample(model: Denoiser, word: Array, digit: Array, key: Array) -> tuple[Array, ...]:
    """Returns an image without guidance, the subject's region, and the guided image."""
    a, b, c = jax.random.split(key, 3)
    start, cond = jax.random.normal(a, (16, 16, 1)), (word, place(digit, b)[2])

    def draw(*references: editing.Reference) -> Array:
        return editing.pivotal_sample(
            model,
            start,
            references,
            ALPHAS,
            TIMESTEPS,
            cond=cond,
            guide_below=0.4,
            window=0,
            key=b,
        )

    plain = draw()
    region = editing.region_masks(*attention(model, plain, cond, c), num_steps=0)
    return plain, region, draw(editing.Reference(*place(digit, c)[:2], region))


def error(images: Array, digits: np.ndarray) -> float:
    """Returns the mean RMSE to the reference, at the place where each fits best."""
    crops = np.lib.stride_tricks.sliding_window_view(images[..., 0], (8, 8), (1, 2))
    return np.sqrt(
        ((crops - digits[:, None, None]) ** 2).mean((3, 4)).min((1, 2))
    ).mean()


def experiment(
    steps: int, count: int
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Returns the figures, and some images, for references that nothing trained on."""
    pixels, labels = map(np.asarray, load_digits(return_X_y=True))
    digits = (pixels.reshape(-1, 8, 8) / 8 - 1).astype("f4")
    unseen, seen = digits[:count], jnp.asarray(digits[200:])
    model = pretrain(seen, jnp.asarray(labels[200:]), steps)
    first, second, third = jax.random.split(jax.random.key(0), 3)
    encoder = Encoder(eqx.nn.MLP(64, 32, 64, 1, key=first))
    untrained = editing.PivotEncoder(encoder, 32, WIDTH, key=second)
    fit = trainer(pivot_loss, steps // 8, "pivot")
    blank, keys = model.weights["words"][ANY_DIGIT], jax.random.split(third, count)

    figures, words = {}, blank
    for weight in (0.0, 0.002, 0.02):
        pivot = fit(untrained, model, seen, jnp.asarray(weight))
        words = jax.vmap(pivot, (0, None))(unseen, blank)
        found = overlap(model, words, unseen, keys)
        figures[f"overlap, localization weight {weight}"] = float(found.mean())
    without = sample(model, jnp.tile(blank, (count, 1)), unseen, keys)
    plain, region, guided = sample(model, words, unseen, keys)
    images = {
        "neither": without[0],
        "guidance alone": without[2],
        "pivot alone": plain,
        "both": guided,
    }
    figures |= {f"RMSE, {name}": error(x, unseen) for name, x in images.items()}
    references = np.pad(unseen, [(0, 0), (4, 4), (4, 4)], constant_values=-1)
    regions = np.kron(2.0 * region - 1, np.ones((1, 4, 4)))
    rows = {"reference": references[..., None], **images, "region": regions[..., None]}
    return figures, {name: np.asarray(x[:10]) for name, x in rows.items()}


def main() -> None:
    parser = command_line(__doc__)
    figures, rows = experiment(*((20, 2) if parser.parse_args().quick else (2000, 100)))
    for name, value in figures.items():
        print(f"{name:38}{value:.3f}")
    save_grid("pivotal_digits", rows)


if __name__ == "__main__":
    main()
