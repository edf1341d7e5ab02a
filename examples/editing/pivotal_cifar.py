"""Reference-based guidance on google/ddpm-cifar10-32, which is downloaded (143 MB).

The references are the model's own samples. Each one's central patch is to appear 2
pixels lower and 4 to the right, so the truth is known. The start is a blurred draft of
it.
"""

from typing import Any

import jax
import numpy as np
from _grids import save_grid
from jax import Array
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image
from tqdm import tqdm

from jaxopt_suite import editing, pretrained
from jaxopt_suite._examples import command_line

MASK = np.pad(np.ones((20, 20), bool), 6)
REGION = np.roll(MASK, (2, 4), (0, 1))
START = 200


def figures(images: np.ndarray, truth: np.ndarray, plain: np.ndarray) -> list[float]:
    """Returns the region's RMSE and detail correlation, and the change outside."""
    a, b = (x - gaussian_filter(x, (0, 1.5, 1.5, 0)) for x in (images, truth))
    detail = [
        np.corrcoef(x[REGION].ravel(), y[REGION].ravel())[0, 1]
        for x, y in zip(a, b, strict=True)
    ]
    inside, outside = (images - truth)[:, REGION], (images - plain)[:, ~REGION]
    rmse, change = (np.sqrt((x**2).mean((1, 2))).mean() for x in (inside, outside))
    return [rmse, float(np.mean(detail)), change]


def experiment(
    name: str, count: int, quick: bool = False
) -> tuple[dict[str, list[float]], dict[str, np.ndarray]]:
    """Returns each setting's `figures`, and its images."""
    unet, keys = (
        pretrained.load_unet(name),
        jax.random.split(jax.random.key(0), (3, count)),
    )
    alphas, steps = (
        unet.alphas_cumprod,
        np.linspace(START, 10, 1 if quick else 8).astype(int),
    )

    def sample(
        start: Array,
        steps: np.ndarray,
        *references: editing.Reference,
        key: Array,
        **options: Any,
    ) -> Array:
        return editing.pivotal_sample(
            unet, start, references, alphas, steps, key=key, **options
        )

    if quick:
        references = (
            load_sample_image("flower.jpg")[None, 80:336:8, 190:446:8] / 127.5 - 1
        )
    else:
        noise, whole = (
            jax.random.normal(keys[0, 0], (count, 32, 32, 3)),
            np.linspace(900, 10, 8).astype(int),
        )
        references = np.array(
            [sample(z, whole, key=keys[0, 0]) for z in tqdm(noise, "references")]
        )
    truth = np.roll(references, (2, 4), (1, 2))
    starts = [
        editing.coarse_pivot(x, alphas[START], key=k)
        for x, k in zip(truth, keys[1], strict=True)
    ]
    settings = {"pivot alone": {"strength": 0.0}, "guided": {}}
    if not quick:
        settings["guided, no gradient mask"] = {"mask_gradient": False}
    rows = {}
    for label, options in settings.items():
        found = []
        for i in tqdm(range(count), label):
            # A strength of 0 equals no reference, and saves a quick run compiling.
            guides = [editing.Reference(references[i], MASK, REGION)][
                : quick or label != "pivot alone"
            ]
            found.append(
                sample(starts[i], steps, *guides, key=keys[2, i], window=1, **options)
            )
        rows[label] = np.array(found)
    table = {label: figures(x, truth, rows["pivot alone"]) for label, x in rows.items()}
    return table, {"reference": references, "truth": truth, **rows}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="or a folder")
    options = parser.parse_args()
    table, rows = experiment(options.model, 1 if options.quick else 8, options.quick)
    print(f"{'':26}{'RMSE':>8}{'detail':>8}{'outside':>8}")
    for label, row in table.items():
        print(f"{label:26}" + "".join(f"{x:8.3f}" for x in row))
    save_grid("pivotal_cifar", rows)


if __name__ == "__main__":
    main()
