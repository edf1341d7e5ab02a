"""Plots of a quality-diversity archive, and of the behaviours in it."""

from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, import_extra
from jaxopt_suite.plot._axes import given_or_new
from jaxopt_suite.search import Archive

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def archive(
    archive: Archive, *, descriptors: tuple[int, int] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """Draws each cell's best score as a heat map, with empty cells blank.

    Args:
        archive: A `search.Archive`. One with a single descriptor is drawn as a strip.
        descriptors: Which two to draw. Over the others, the best score is shown.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from jaxopt_suite import plot, search
        >>> grid = search.Archive.empty(0.0, bounds=[(0, 1), (2, 4)], cells=5)
        >>> plot.archive(grid).get_ylabel()
        'descriptor 1'
    """
    checks.instance("archive", archive, Archive, "a search.Archive")
    scores, bounds = np.asarray(archive.scores), np.asarray(archive.bounds).tolist()
    checks.shape("archive.scores", scores, "cells")
    scores = scores.reshape(archive.shape)
    if strip := scores.ndim == 1:
        scores, bounds = scores[:, None], [*bounds, [0, 1]]
    if len(set(descriptors) & set(range(scores.ndim))) != 2 or len(descriptors) != 2:
        raise ValueError(
            f"descriptors must be two different axes below {scores.ndim}, "
            f"got {descriptors}."
        )
    i, j = descriptors
    best = np.moveaxis(scores, (j, i), (0, 1)).max(tuple(range(2, scores.ndim)))
    ax = given_or_new(ax)
    image = ax.imshow(
        np.ma.masked_invalid(best),
        origin="lower",
        aspect="auto",
        extent=(*bounds[i], *bounds[j]),
    )
    ax.figure.colorbar(image, ax=ax, label="score")
    ax.set(xlabel=f"descriptor {i}", ylabel="" if strip else f"descriptor {j}")
    if strip:
        ax.set_yticks([])
    return ax


def behaviors(
    paths: ArrayLike,
    scores: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws the elites' paths, coloured by score, with a dot where each ends.

    Args:
        paths: Shape (policies, T, 2) for a plane, or (policies, T) for a value in time.
        scores: One for each policy. Those that are not finite, as an archive's empty
            cells are, are left out.
        mask: Shape (policies, T), false after a rollout's end.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from jaxopt_suite import plot
        >>> ax = plot.behaviors([[0, 1, 2], [0, -1, 0]], [1.0, -float("inf")])
        >>> len(ax.collections[0].get_segments())
        1
    """
    paths, scores = (
        checks.real_array("paths", paths),
        checks.real_array("scores", scores),
    )
    checks.shape("paths", paths, "policies", "T", *([] if paths.ndim == 2 else [2]))
    checks.shape("scores", scores, len(paths), because="to match paths")
    mask = checks.real_array("mask", np.ones(paths.shape[:2]) if mask is None else mask)
    checks.shape("mask", mask, *paths.shape[:2], because="to match paths")
    points, values, real = (
        np.asarray(paths, float),
        np.asarray(scores, float),
        np.asarray(mask) != 0,
    )
    if points.ndim == 2:
        points = np.stack(np.broadcast_arrays(np.arange(points.shape[1]), points), -1)
    shown = [i for i in np.argsort(values) if np.isfinite(values[i]) and real[i].any()]
    if not shown:
        raise ValueError("scores must hold a finite one to draw, got none.")
    lines = [points[i, real[i]] for i in shown]
    ax = given_or_new(ax)
    collection = import_extra("matplotlib.collections", "plot").LineCollection
    ax.add_collection(collection(lines, array=values[shown], linewidths=0.7, alpha=0.6))
    ends = np.array([line[-1] for line in lines])
    dots = ax.scatter(ends[:, 0], ends[:, 1], s=8, c=values[shown], zorder=3)
    ax.figure.colorbar(dots, ax=ax, label="score")
    return ax
