"""Fits a photograph from pixel coordinates, by Levenberg-Marquardt and by Adam.

The default is a crop of china.jpg, which comes with scikit-learn.
"""

import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from PIL import Image
from sklearn.datasets import load_sample_image
from tqdm import tqdm

from jaxopt_suite import solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, minimize, save_figure

WIDTH = 20
RATES = (3e-3, 1e-2, 3e-2, 1e-1)


def load_image(path: pathlib.Path | None, side: int) -> np.ndarray:
    sample = load_sample_image("china.jpg")
    image = Image.open(path) if path else Image.fromarray(sample[60:260, 100:300])
    return np.asarray(image.convert("L").resize((side, side)), np.float32) / 255


def residuals(params: Any, image: Array) -> Array:
    x = (2 * jnp.indices(image.shape) / len(image) - 1).transpose(1, 2, 0)
    for weight, bias in params[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ params[-1] + 0.5 - image


def experiment(image: np.ndarray, steps: int, adam_steps: int) -> dict[str, np.ndarray]:
    """Returns each method's residuals. Adam's are those of its best rate."""
    rng = np.random.default_rng(0)
    params = [
        (rng.normal(0, 3, (2, WIDTH)), rng.normal(0, 1.5, WIDTH)),
        (rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)), np.zeros(WIDTH)),
        rng.normal(0, 0.01, WIDTH),
    ]

    @jax.jit
    def adam(rate: float) -> Array:
        optimizer = optax.adam(lambda i: rate * (1 - i / adam_steps))

        def loss(params: Any, _: Array) -> Array:
            return (residuals(params, pixels) ** 2).sum()

        fitted = minimize(loss, optimizer, params, jnp.arange(adam_steps))
        return residuals(fitted, pixels)

    pixels = jnp.asarray(image)
    solution = solvers.least_squares_lm(
        residuals, params, args=(pixels,), max_steps=steps, progress=True
    )
    tried = [np.asarray(adam(rate)) for rate in tqdm(RATES, "Adam's rates")]
    return {
        f"Levenberg-Marquardt, {steps} steps": np.asarray(
            residuals(solution.x, pixels)
        ),
        f"Adam, {adam_steps} steps": min(tried, key=lambda r: (r**2).sum()),
    }


def psnr(errors: np.ndarray) -> float:
    return -10 * np.log10((errors**2).mean())


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="your own image")
    options = parser.parse_args()
    image = load_image(options.data, 16 if options.quick else 40)
    results = experiment(image, *((20, 200) if options.quick else (200, 5000)))
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.8), layout="constrained")
    pictures = {"the image": image}
    for name, errors in results.items():
        print(f"{name:32}PSNR {psnr(errors):.1f} dB")
        pictures[f"{name}: {psnr(errors):.1f} dB"] = image + errors
    for panel, (title, picture) in zip(axes, pictures.items(), strict=True):
        panel.imshow(picture, cmap="gray", vmin=0, vmax=1)
        panel.set_title(title, fontsize="medium")
        panel.set_axis_off()
    save_figure("image_fit", figure)


if __name__ == "__main__":
    main()
