"""Recent optimization methods as optax transformations, solvers and Equinox modules.

Packages load on first use: importing this starts no backend and changes no setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxopt_suite import (
        conformal,
        control,
        distributed,
        dp,
        editing,
        io,
        layers,
        manifolds,
        objectives,
        optimizers,
        plot,
        pretrained,
        qp,
        rl,
        rotations,
        search,
        sets,
        solvers,
        transport,
    )
    from jaxopt_suite._core import Solution, Status, show_config

__version__ = "0.1.0"

__all__ = [
    "Solution",
    "Status",
    "conformal",
    "control",
    "distributed",
    "dp",
    "editing",
    "io",
    "layers",
    "manifolds",
    "objectives",
    "optimizers",
    "plot",
    "pretrained",
    "qp",
    "rl",
    "rotations",
    "search",
    "sets",
    "show_config",
    "solvers",
    "transport",
]

_FROM_CORE = ("Solution", "Status", "show_config")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> Any:
        if name in _FROM_CORE:
            return getattr(importlib.import_module(f"{__name__}._core"), name)
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
