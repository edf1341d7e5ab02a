"""Matplotlib views of results. They need the `plot` extra, and run on the host."""

from jaxopt_suite.plot._archives import archive, behaviors
from jaxopt_suite.plot._inventory import stock_levels
from jaxopt_suite.plot._routing import cost_distribution, routes

__all__ = ["archive", "behaviors", "cost_distribution", "routes", "stock_levels"]
