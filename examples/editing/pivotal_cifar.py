"""Reference-based guidance on google/ddpm-cifar10-32, which is downloaded (143 MB).

The references are the model's own samples. Each one's central patch is to appear 2
pixels lower and 4 to the right, so the truth is known. The start is a blurred draft of
it.
"""

import pathlib
import sys
from typing import Any

import jax
import numpy as np
from _grids import save_grid
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image
from tqdm import tqdm

from jaxopt_suite import editing, pretrained

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line

MASK = np.pad(np.ones((20, 20), bool), 6)
REGION = np.roll(MASK, (2, 4), (0, 1))
START = 200
SETTINGS: dict[str, dict[str, Any]] = {
    "guided": {"window": 0},
    "guided, no gradient mask": {"window": 0, "mask_gradient": False},
    "guided, matches within a cell": {"window": 1},
    "guided, matches anywhere": {},
}


def figures(images: np.ndarray, truth: np.ndarray, plain: np.ndarray) -> list[float]:
    """Returns the region's RMSE and detail correlation, and the change outside."""
    a, b = (x - gaussian_filter(x, (0, 1.5, 1.5, 0)) for x in (images, truth))
    detail = [
        np.corrcoef(x[REGION].ravel(), y[REGION].ravel())[0, 1]
        for x, y in zip(a, b, strict=True)
    ]
    inside, outside = (images - truth)[:, REGION], (images - plain)[:, ~REGION]
    rmse, change = (np.sqrt((x**2).mean((1, 2))).mean() for x in (inside, outside))
    return [float(x) for x in (rmse, np.mean(detail), change)]


def own_samples(unet: pretrained.UNet, keys: jax.Array) -> np.ndarray:
    steps, found = np.linspace(900, 10, 8).astype(int), []
    for key in tqdm(keys, "references"):
        noise = jax.random.normal(key, unet.image_shape)
        found.append(
            editing.pivotal_sample(unet, noise, [], unet.alphas_cumprod, steps, key=key)
        )
    return np.array(found)


def experiment(
    name: str, count: int, quick: bool = False
) -> tuple[dict[str, list[float]], dict[str, np.ndarray]]:
    """Returns each setting's `figures`, and its images."""
    unet = pretrained.load_unet(name)
    keys = jax.random.split(jax.random.key(0), (3, count))
    alphas = unet.alphas_cumprod
    steps = np.linspace(START, 10, 2 if quick else 8).astype(int)
    if quick:
        photo = load_sample_image("flower.jpg")
        references = photo[None, 80:336:8, 190:446:8] / 127.5 - 1
    else:
        references = own_samples(unet, keys[0])
    truth = np.roll(references, (2, 4), (1, 2))

    def sample(i: int, guided: bool = True, **options: Any) -> jax.Array:
        start = editing.coarse_pivot(truth[i], alphas[START], key=keys[1, i])
        guides = [editing.Reference(references[i], MASK, REGION)] if guided else []
        return editing.pivotal_sample(
            unet, start, guides, alphas, steps, key=keys[2, i], **options
        )

    if quick:  # a strength of 0 equals no guidance, and shares the compilation
        settings = {
            "pivot alone": {"window": 0, "strength": 0.0},
            "guided": {"window": 0, "strength": 0.25},
        }
    else:
        settings = {"pivot alone": {"guided": False}} | SETTINGS
    rows = {
        label: np.array([sample(i, **options) for i in tqdm(range(count), label)])
        for label, options in settings.items()
    }
    table = {label: figures(x, truth, rows["pivot alone"]) for label, x in rows.items()}
    return table, {"reference": references, "truth": truth, **rows}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="or a folder")
    options = parser.parse_args()
    table, rows = experiment(options.model, 1 if options.quick else 8, options.quick)
    print(f"{'':30}{'RMSE':>8}{'detail':>8}{'outside':>8}")
    for label, row in table.items():
        print(f"{label:30}" + "".join(f"{x:8.3f}" for x in row))
    save_grid("pivotal_cifar", rows)


if __name__ == "__main__":
    main()
