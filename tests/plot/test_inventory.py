import numpy as np
import pytest

from jaxopt_suite import plot


def test_stock_levels_draws_the_median_and_the_mean_delivery_of_valid_scenarios():
    stock = [[1, 0], [2, 4], [9, 5], [np.nan, np.nan]]
    ax = plot.stock_levels(stock, [[0, 3], [0, 6], [3, 0], [1, 1]])
    assert ax.lines[0].get_ydata().tolist() == [2, 4]
    assert [bar.get_height() for bar in ax.patches] == [1, 3]


def test_stock_levels_refuses_what_it_cannot_draw():
    with pytest.raises(ValueError, match=r"stock must have shape \(scenarios, days\)"):
        plot.stock_levels(np.ones((2, 3, 4)), np.ones((2, 3, 4)))
    with pytest.raises(ValueError, match="quantity must have shape"):
        plot.stock_levels([1, 2], [1])
    with pytest.raises(ValueError, match="a finite scenario"):
        plot.stock_levels([np.nan], [1])
