"""Matplotlib views of results. They need the `plot` extra, and run on the host."""

from jaxopt_suite.plot._views import (
    archive,
    behaviors,
    cost_distribution,
    routes,
    stock_levels,
)

__all__ = ["archive", "behaviors", "cost_distribution", "routes", "stock_levels"]
