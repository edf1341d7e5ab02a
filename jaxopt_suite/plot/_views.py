"""Plots of routes, of costs and stock over scenarios, and of archives."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, import_extra
from jaxopt_suite.search import Archive

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def given_or_new(ax: "Axes | None") -> "Axes":
    """Returns the user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def routes(
    coordinates: ArrayLike, routes: Sequence[Sequence[int]], *, ax: "Axes | None" = None
) -> "Axes":
    """Draws routes in colours, with their legs to and from the depot faint.

    Args:
        coordinates: Shape (n + 1, 2), with the depot first.
        routes: The customers of each route, as `SplitResult.routes` lists them.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from jaxopt_suite import plot
        >>> ax = plot.routes([[0, 0], [1, 0], [1, 1], [-1, 1]], [[1, 2], [3]])
        >>> ax.get_title()
        '2 routes'
    """
    points = np.asarray(checks.shaped("coordinates", coordinates, "n + 1", 2))
    stops = [np.asarray(route) for route in routes]
    for route in stops:
        if route.ndim != 1 or not np.isin(route, np.arange(1, len(points))).all():
            raise ValueError(
                f"routes must be lists of the customers 1..{len(points) - 1}, got "
                f"{route.tolist()}."
            )
    stops = [route.astype(int) for route in stops if route.size]

    ax = given_or_new(ax)
    ax.scatter(*points[1:].T, s=6, color="0.6")
    for index, route in enumerate(stops):
        color = f"C{index}"
        ax.plot(*points[route].T, "o-", color=color, markersize=3.5, linewidth=1.4)
        legs = points[[route[0], 0, route[-1]]]
        ax.plot(*legs.T, color=color, linewidth=0.6, alpha=0.35, zorder=1)
    ax.scatter(*points[0], s=60, marker="s", color="black", zorder=3, label="depot")
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_title(f"{len(stops)} route{'s' * (len(stops) != 1)}")
    return ax


def cost_distribution(
    costs: ArrayLike | Mapping[str, ArrayLike],
    *,
    bins: int = 60,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws histograms of costs over scenarios, on shared bins, with their means.

    Args:
        costs: Shape (scenarios,), or several such arrays by name. The legend counts the
            costs that are not finite, which are not drawn.
        bins: The number of bins.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from jaxopt_suite import plot
        >>> ax = plot.cost_distribution({"ours": [1.0, 2.0, 3.0, float("inf")]})
        >>> ax.get_legend_handles_labels()[1]
        ['ours: mean 2 (1 not finite, left out)']
    """
    checks.count("bins", bins, least=1)
    samples = {}
    for name, sample in (costs if isinstance(costs, Mapping) else {"": costs}).items():
        samples[name] = np.asarray(checks.shaped("costs", sample, "scenarios"), float)
    finite = {name: x[np.isfinite(x)] for name, x in samples.items()}
    if not any(x.size for x in finite.values()):
        raise ValueError("costs must hold a finite cost to draw, got none.")
    edges = np.histogram_bin_edges(np.concatenate(list(finite.values())), bins)

    ax = given_or_new(ax)
    for index, (name, x) in enumerate(finite.items()):
        color, total = f"C{index}", len(samples[name])
        label = f"mean {x.mean():.6g}" if x.size else "nothing"
        if x.size < total:
            label += f" ({total - x.size} not finite, left out)"
        fractions = np.histogram(x, edges)[0] / max(total, 1)
        label = f"{name}: {label}" if name else label
        ax.stairs(fractions, edges, fill=True, alpha=0.45, color=color, label=label)
        if x.size:
            ax.axvline(x.mean(), color=color, linestyle="--", linewidth=1.2)
    ax.set(xlabel="cost", ylabel="share of scenarios")
    ax.margins(y=0.25)
    ax.legend(loc="upper right")
    return ax


def stock_levels(
    stock: ArrayLike, quantity: ArrayLike, *, ax: "Axes | None" = None
) -> "Axes":
    """Draws one customer's closing stock by day, over bars of the mean delivery.

    Args:
        stock: Shape (days,) or (scenarios, days). The line is the median, in a band
            from the 5th to the 95th percentile. Scenarios with a NaN are left out.
        quantity: The deliveries, of the same shape.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from jaxopt_suite import plot
        >>> ax = plot.stock_levels([1, 3, 0, 4], [0, 9, 0, 10])
        >>> ax.get_legend_handles_labels()[1]
        ['closing stock', 'delivery']
    """
    stock = checks.real_array("stock", stock)
    checks.shape(
        "stock", stock, *(("days",) if stock.ndim == 1 else ("scenarios", "days"))
    )
    quantity = checks.shaped(
        "quantity", quantity, *stock.shape, because="to match stock"
    )
    levels, deliveries = (
        np.atleast_2d(np.asarray(x, float)) for x in (stock, quantity)
    )
    usable = np.isfinite(levels + deliveries).all(1)
    if not levels[usable].size:
        raise ValueError("stock must hold a finite scenario to draw, got none.")
    low, median, high = np.percentile(levels[usable], [5, 50, 95], 0)
    days, many = np.arange(len(median)), len(levels) > 1

    ax = given_or_new(ax)
    label = "mean delivery" if many else "delivery"
    ax.bar(days, deliveries[usable].mean(0), 0.5, color="0.8", label=label)
    ax.plot(days, median, "o-", color="C0", label="closing stock")
    if many:
        ax.fill_between(days, low, high, color="C0", alpha=0.25, label="5% to 95%")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="day", ylabel="units")
    ax.margins(y=0.35)
    ax.set_ylim(bottom=0)
    ax.legend(loc="upper right", fontsize="small")
    return ax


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
    paths = checks.real_array("paths", paths)
    checks.shape("paths", paths, "policies", "T", *([] if paths.ndim == 2 else [2]))
    scores = checks.shaped("scores", scores, len(paths), because="to match paths")
    mask = np.ones(paths.shape[:2]) if mask is None else mask
    mask = checks.shaped("mask", mask, *paths.shape[:2], because="to match paths")
    points, values = np.asarray(paths, float), np.asarray(scores, float)
    real = np.asarray(mask) != 0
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
