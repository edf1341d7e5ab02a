"""Inventory routing instances in the format of Archetti et al."""

import re
import warnings
from typing import Literal

import equinox as eqx
import numpy as np
from scipy.spatial.distance import cdist

from jaxopt_suite._core import checks
from jaxopt_suite.io import _text
from jaxopt_suite.io._text import NUMBER

_MAX_NODES, _MAX_DAYS = 20_001, 10_000
_HEADER = "nodes", "days", "capacity"
_SUPPLIER = "id", "x", "y", "stock", "production", "holding cost"
_CUSTOMER = "id", "x", "y", "stock", "maximum", "minimum", "demand", "holding cost"

_Line = tuple[int, list[str]]


class InventoryInstance(eqx.Module):
    """What `read_irp` returns, in NumPy arrays with the supplier as node 0.

    A field that is named like an argument of `dp.optimize_inventory_routing` can be
    passed as it, with two exceptions: `demands` is one day's, so spread it over
    scenarios and days, and `max_vehicles` may be None, so choose one. The customers'
    arrays have shape (n + 1,), and 0 for the supplier.

    Attributes:
        distances: Shape (n + 1, n + 1).
        coordinates: Shape (n + 1, 2).
        num_days: The horizon.
        capacity: The load that a vehicle carries.
        max_vehicles: The fleet, if the header has it as a fourth number; else None.
        demands: What each customer uses in a day.
        max_level: Each customer's largest stock.
        initial_level: Each customer's stock at the start.
        holding_cost: What a unit in each customer's stock costs a day.
        supplier_level: The supplier's stock at the start.
        production: What the supplier gains each day.
        supplier_holding_cost: What a unit in the supplier's stock costs a day.
    """

    distances: np.ndarray
    coordinates: np.ndarray
    num_days: int = eqx.field(static=True)
    capacity: float
    max_vehicles: int | None = eqx.field(static=True)
    demands: np.ndarray
    max_level: np.ndarray
    initial_level: np.ndarray
    holding_cost: np.ndarray
    supplier_level: float
    production: float
    supplier_holding_cost: float


def read_irp(
    path: _text.Path,
    *,
    rounding: Literal["nearest", "none"] = "nearest",
    encoding: str = "utf-8",
) -> InventoryInstance:
    """Reads an inventory routing instance of at most 20,001 nodes and 10,000 days.

    The format is that of Archetti, Bertazzi, Laporte and Speranza (2007). Line 1 holds
    the nodes, the days and a vehicle's capacity. Line 2 is the supplier: id, x, y,
    stock, production and holding cost. Each further line is a customer: id, x, y,
    stock, maximum level, minimum level, demand and holding cost. The ids count up from
    the supplier's. A minimum level above 0, which `dp` cannot honour, gives a warning.

    Args:
        path: The file.
        rounding: Whether the Euclidean distances are rounded to the nearest integer, as
            that set expects.
        encoding: The file's. A comment may hold bytes that do not fit it.

    Returns:
        The instance. The files give no price for lost demand.

    Raises:
        ValueError: If the file is cut short, is too large, or disagrees with its own
            header. The message names the file and the cause.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxopt_suite import io
        >>> lines = ["2 3 50", "1 0 0 90 10 0.3", "2 3 4 20 30 0 10 0.2", ""]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "tiny.dat")
        ...     _ = path.write_text(chr(10).join(lines))
        ...     instance = io.read_irp(path)
        >>> instance.distances.tolist(), instance.max_level.tolist()
        ([[0.0, 5.0], [5.0, 0.0]], [0.0, 30.0])
    """
    checks.choice("rounding", rounding, ("nearest", "none"))
    with _text.naming(path):
        text = _text.read_text(path, encoding, comment=".*#")
        fields = (line.partition("#")[0].split() for line in text.split("\n"))
        lines = [(number, words) for number, words in enumerate(fields, 1) if words]
        if not lines:
            raise ValueError("it is empty.")
        nodes, days, capacity, fleet = _header(lines[0])
        if len(lines) - 1 != nodes:
            raise ValueError(
                f"its header says {nodes} nodes, but {len(lines) - 1} lines follow."
            )
        *place, level, production, supplier_cost = _numbers(lines[1], _SUPPLIER)
        rows = [_numbers(line, _CUSTOMER) for line in lines[2:]]
        if not text[-1].isspace():
            _check_last_number(lines)
        table = np.array([[*place, 0, 0, 0, 0, 0], *rows])
        table = table[_node_order(table[:, 0])]
        _, _, _, stock, most, least, demands, holding_cost = table.T
        if (stock > most).any():
            raise ValueError(
                f"the stock of node {table[(stock > most).argmax(), 0]:g} is above its "
                "maximum."
            )
    if least.any():
        warnings.warn(f"{path}: read_irp ignores the minimum levels.", stacklevel=2)
    distances = cdist(table[:, 1:3], table[:, 1:3])
    return InventoryInstance(
        distances=np.floor(distances + 0.5) if rounding == "nearest" else distances,
        coordinates=table[:, 1:3],
        num_days=days,
        capacity=capacity,
        max_vehicles=fleet,
        demands=demands,
        max_level=most,
        initial_level=stock,
        holding_cost=holding_cost,
        supplier_level=level,
        production=production,
        supplier_holding_cost=supplier_cost,
    )


def _numbers(line: _Line, names: tuple[str, ...]) -> list[float]:
    number, words = line
    numeric = all(re.fullmatch(NUMBER, x, re.IGNORECASE | re.ASCII) for x in words)
    if len(words) != len(names) or not numeric:
        raise ValueError(
            f"line {number} must hold {len(names)} numbers with blanks between them "
            f"({', '.join(names)}), got {' '.join(words)[:60]!r}."
        )
    values = [float(word) for word in words]
    for name, value in zip(names, values, strict=True):
        if abs(value) > 1e150 or (value < 0 and name not in ("x", "y")):
            fault = "too large" if abs(value) > 1e150 else "negative"
            raise ValueError(f"in line {number}, the {name} is {fault}.")
    return values


def _header(line: _Line) -> tuple[int, int, float, int | None]:
    names = (*_HEADER, "vehicles") if len(line[1]) == 4 else _HEADER
    header: dict[str, float] = dict(zip(names, _numbers(line, names), strict=True))
    limits = {"nodes": _MAX_NODES, "days": _MAX_DAYS, "vehicles": _MAX_NODES}
    for name, limit in limits.items():
        count = header.get(name, 1)
        if count < 1 or count % 1:
            raise ValueError(
                f"its {name} must be a whole number from 1, got {count:g}."
            )
        if count > limit:
            raise ValueError(f"it has {count:g} {name}, and the limit is {limit}.")
    fleet = int(header["vehicles"]) if "vehicles" in header else None
    return int(header["nodes"]), int(header["days"]), header["capacity"], fleet


def _check_last_number(lines: list[_Line]) -> None:
    """Without a line end, the last number is trusted if it is as long as its like."""
    decimals = [len(words[-1].partition(".")[2]) for _, words in lines[1:]]
    if decimals[-1] < max(decimals[:-1], default=1):
        raise ValueError(
            f"it may be cut short, as it ends in {lines[-1][1][-1]!r} without a line "
            "end. If it is whole, add one."
        )


def _node_order(ids: np.ndarray) -> np.ndarray:
    missing = np.setdiff1d(ids[0] + np.arange(len(ids)), ids)
    if missing.size:
        raise ValueError(
            f"the ids must count up from the supplier's, but lack {missing[0]:g}."
        )
    return np.argsort(ids)
