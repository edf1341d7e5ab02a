"""Rows of images with a title each."""

import pathlib
import sys

import matplotlib.pyplot as plt
import numpy as np

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import save_figure


def save_grid(name: str, rows: dict[str, np.ndarray]) -> None:
    """Takes arrays (images, height, width, channels) with values from -1 to 1."""
    figure, axes = plt.subplots(len(rows), figsize=(8, 1.3 * len(rows)), layout="tight")
    for ax, (title, images) in zip(axes, rows.items(), strict=True):
        framed = np.pad(images, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=1)
        ax.imshow(np.hstack(list(framed)).clip(-1, 1) / 2 + 0.5, "gray", vmin=0, vmax=1)
        ax.set_title(title, fontsize=9)
        ax.axis("off")
    save_figure(name, figure)
