"""Denoises a photograph while keeping its row and column sums, beside plain TV."""

import pathlib
import sys

import matplotlib.pyplot as plt
import numpy as np
import skimage.data
import skimage.restoration

from jaxopt_suite import manifolds

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def experiment(clean: np.ndarray, seed: int = 0) -> dict[str, np.ndarray]:
    noise = np.random.default_rng(seed).normal(size=clean.shape)
    noisy = np.maximum(clean + 0.3 * noise, 0.01)
    return {
        "noisy": noisy,
        "fixed sums": np.asarray(manifolds.rim_denoise(noisy)),
        "columns within 10%": np.asarray(manifolds.rim_denoise(noisy, slack=0.1)),
        "scikit-image's TV": skimage.restoration.denoise_tv_chambolle(noisy, 0.3),
    }


def psnr(image: np.ndarray, clean: np.ndarray) -> float:
    return -10 * np.log10(((image - clean) ** 2).mean())


def camera(size: int) -> np.ndarray:
    blocks = skimage.data.camera().reshape(size, 512 // size, size, -1)
    return blocks.mean((1, 3)) / 255


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="an image file")
    options = parser.parse_args()
    if options.data:
        clean = np.atleast_3d(plt.imread(options.data))[..., :3].mean(2)
        clean /= clean.max()
    else:
        clean = camera(64 if options.quick else 128)
    figure, panels = plt.subplots(1, 4, figsize=(10, 3), layout="constrained")
    for axes, (name, image) in zip(panels, experiment(clean).items(), strict=True):
        print(f"{name:20}{psnr(image, clean):.1f} dB")
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set(title=f"{name}\n{psnr(image, clean):.1f} dB", xticks=[], yticks=[])
    save_figure("denoising", figure)


if __name__ == "__main__":
    main()
