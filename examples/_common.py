"""What the scripts share: a command line, figures, a CSV reader and a training loop.

A script in a folder below adds this one to `sys.path`, so that it runs from anywhere.
"""

import argparse
import contextlib
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser that knows --quick."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny run")
    return parser


def save_figure(name: str, figure: Any = None) -> None:
    """Writes a matplotlib figure, by default the current one, to outputs/<name>.png."""
    import matplotlib.pyplot as plt

    path = pathlib.Path("outputs", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    figure = plt.gcf() if figure is None else figure
    figure.savefig(path, dpi=120, bbox_inches="tight")
    print(f"Saved {path}")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Ends the script with the file's name and the cause, if the file is unreadable."""
    try:
        yield
    except (ValueError, KeyError, OSError) as error:
        raise SystemExit(f"{path}: {error}") from None


def read_table(path: str) -> np.ndarray:
    """Reads comma-separated numbers in UTF-8, with no header."""
    with reading(path):
        table = np.loadtxt(
            path,
            comments=None,
            delimiter=",",
            quotechar='"',
            ndmin=2,
            encoding="utf-8-sig",
        )
        if not table.size:
            raise ValueError("the file has no rows")
        return table


def minimize(
    loss_fn: Callable[[Any, Any], jax.Array],
    optimizer: optax.GradientTransformation,
    params: Any,
    batches: Any,
) -> Any:
    """Returns the parameters after a step of the optimizer on each batch."""

    def step(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], None]:
        params, state = carry
        grads = jax.grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return params
