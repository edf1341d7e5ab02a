"""Plots of stock over days and scenarios."""

from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.plot._axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    quantity = checks.real_array("quantity", quantity)
    checks.shape("quantity", quantity, *stock.shape, because="to match stock")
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
