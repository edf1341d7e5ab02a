"""The command line and the saved figure that all scripts in examples/ share.

It lives in the package so that a script runs from any folder.
"""

import argparse
import pathlib
from typing import Any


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
