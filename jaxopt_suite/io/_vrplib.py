"""Routing instances and solutions, by the `vrplib` package.

That takes any file on trust: it drops the nodes' numbers, and compares nothing with the
header. So the checks are here, and `_edge_weights` has the distances that it lacks.
"""

import collections
import re
import warnings
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
import vrplib
from jax.typing import ArrayLike
from vrplib import parse

from jaxopt_suite._core import checks
from jaxopt_suite.io import _edge_weights, _text
from jaxopt_suite.io._edge_weights import ROUNDINGS, WEIGHT_TYPES, Rounding

_MAX_NODES = 20_001
# What a file may hold that has no bearing on the routes.
_CLOSED = "CVRP", "VRP", "ACVRP", "DCVRP", "VRPTW", "CVRPTW", "TSP", "ATSP", "TSPTW"
_IDLE = {"display_data_type", "node_coord_type", "edge_weight_format"}
_SOLOMON_COLUMNS = "node_coord", "demand", "time_window", "service_time"

# A file's entries and sections, by their names in lower case. Each is removed as it is
# read. A section is under "<name> rows", and its rows begin with the node's number.
Parts = dict[str, Any]


class RoutingInstance(eqx.Module):
    """A routing instance, in NumPy arrays with the depot as node 0.

    The fields are named like the arguments of `dp.split`.

    Attributes:
        name: The file's NAME.
        distances: Shape (n + 1, n + 1), from row to column.
        demands: Shape (n + 1,).
        capacity: The load that a vehicle carries.
        coordinates: Shape (n + 1, 2) or (n + 1, 3), or None if the file has none.
        max_duration: The file's DISTANCE or VEHICLES_MAX_DURATION, or None.
        service_time: The file's SERVICE_TIME, for all nodes or for each; else 0.
        max_vehicles: The file's VEHICLES, or None. The k in a name is not a limit.
        time_windows: Shape (n + 1, 2), or None.
        fixed_cost: The file's VEHICLES_FIXED_COST, or None.
    """

    name: str = eqx.field(static=True)
    distances: np.ndarray
    demands: np.ndarray
    capacity: float
    coordinates: np.ndarray | None
    max_duration: float | None
    service_time: float | np.ndarray
    max_vehicles: int | None = eqx.field(static=True)
    time_windows: np.ndarray | None = None
    fixed_cost: float | None = None

    @property
    def problem(self) -> dict[str, Any]:
        """All but the demands, as keywords of `dp.split` and `dp.optimize_tour`."""
        names = ["distances", "capacity", "max_vehicles", "fixed_cost"]
        if self.max_duration is not None or self.time_windows is not None:
            names += ["max_duration", "time_windows", "service_time"]
        return {name: getattr(self, name) for name in names}


def read_vrplib(
    path: _text.Path, *, rounding: Rounding = "nearest", encoding: str = "utf-8"
) -> RoutingInstance:
    """Reads a CVRP or VRPTW instance of at most 20,001 nodes, in TSPLIB's syntax.

    It reads the weight types EUC, CEIL, FLOOR, EXACT, MAN and MAX in 2D and 3D, ATT,
    GEO, and EXPLICIT in every format. The depot becomes node 0 and the customers keep
    their order, so they are numbered as in a `.sol` file. A TSP becomes an instance
    with one vehicle and no demands. In an OVRP the way back to the depot is free. A
    type, key or section that `dp.split` cannot honour, such as backhauls, gives a
    warning.

    Args:
        path: The file.
        rounding: For distances from coordinates. "nearest" rounds as the file's weight
            type says, which for EUC_2D is to the nearest integer. EXACT_2D is neither
            rounded nor scaled by 1000. "none" does not round, as the CMT and Golden
            sets expect although their files do not say so. "dimacs" truncates to one
            decimal, as CVRPLIB's solutions with time windows do. A matrix in the file
            is never rounded.
        encoding: The file's. A comment may hold bytes that do not fit it.

    Returns:
        The instance.

    Raises:
        ValueError: If the file is cut short, is too large, or disagrees with its own
            header. The message names the file and the cause.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxopt_suite import io
        >>> lines = [
        ...     "DIMENSION : 2", "EDGE_WEIGHT_TYPE : EUC_2D", "CAPACITY : 9",
        ...     "NODE_COORD_SECTION", "1 0 0", "2 3 4",
        ...     "DEMAND_SECTION", "1 0", "2 7", "EOF"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "tiny.vrp")
        ...     _ = path.write_text(chr(10).join(lines))
        ...     instance = io.read_vrplib(path)
        >>> instance.distances.tolist(), instance.demands.tolist()
        ([[0.0, 5.0], [5.0, 0.0]], [0, 7])
    """
    checks.choice("rounding", rounding, ROUNDINGS)
    with _text.naming(path):
        text = _text.read_text(path, encoding, comment=r"(?i).*#|\s*COMMENT\b")
        return _instance(path, _parse(text), rounding)


def read_solomon(
    path: _text.Path, *, rounding: Rounding = "none", encoding: str = "utf-8"
) -> RoutingInstance:
    """Reads an instance with time windows in Solomon's format, as Homberger's are too.

    The format does not count its customers, so a file that is cut at the end of a line
    reads as a smaller instance.

    Args:
        path: The file.
        rounding: Of the distances: "none", "nearest", or "dimacs", which truncates to
            one decimal. CVRPLIB's solutions use the last, and SINTEF's the first.
        encoding: The file's.

    Returns:
        The instance.

    Raises:
        ValueError: As for `read_vrplib`.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxopt_suite import io
        >>> lines = [
        ...     "tiny", "VEHICLE", "NUMBER CAPACITY", "2 9", "CUSTOMER",
        ...     "CUST NO. XCOORD. YCOORD. DEMAND READY TIME DUE DATE SERVICE TIME",
        ...     "0 0 0 0 0 99 0", "1 3 4 7 10 20 5", ""]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "tiny.txt")
        ...     _ = path.write_text(chr(10).join(lines))
        ...     io.read_solomon(path).time_windows.tolist()
        [[0, 99], [10, 20]]
    """
    checks.choice("rounding", rounding, ROUNDINGS)
    with _text.naming(path):
        text = _text.read_text(path, encoding, comment=r".*#")
        lines = _lines(text)
        try:  # the header alone, as `vrplib` would truncate the table's fractions
            header = "\n".join(lines[:6]).upper() + 2 * "\n0 0 0 0 0 0 0"
            fleet = parse.parse_solomon(header, compute_edge_weights=False)
        except (RuntimeError, ValueError):
            raise ValueError("it does not begin with Solomon's six lines.") from None
        table = _numbers("CUSTOMER", [line.split() for line in lines[6:]], 7)
        if not text[-1].isspace() and len({*table[1:-1, -1]}) == 1:
            _check_end(table[-1, -1] == table[-2, -1])  # they share a service time
        parts = {key: fleet[key] for key in ("vehicles", "capacity")}
        parts |= {"name": lines[0], "dimension": len(table)}
        columns = np.hsplit(table[:, 1:], [2, 3, 5])
        for name, values in zip(_SOLOMON_COLUMNS, columns, strict=True):
            parts[f"{name} rows"] = np.c_[table[:, 0] - table[0, 0] + 1, values]
        return _instance(path, parts | {"edge_weight_type": "EUC_2D"}, rounding)


def write_solution(
    path: _text.Path, routes: Sequence[ArrayLike], *, cost: ArrayLike | None = None
) -> None:
    """Writes routes as a `.sol` file, which `vrplib` and PyVRP read.

    Args:
        path: The file.
        routes: The customers of each route, as `SplitResult.routes` lists them.
        cost: If given, it is written on the last line.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxopt_suite import io
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "plan.sol")
        ...     io.write_solution(path, [[2, 1], [3]], cost=42.0)
        ...     print(path.read_text())
        Route #1: 2 1
        Route #2: 3
        Cost: 42
        <BLANKLINE>
    """
    used = [checks.integer_array("routes", x) for x in routes if np.size(x)]
    for route in used:
        checks.shape("each of routes", route, "customers")
    if not used:
        raise ValueError("routes must hold a route, got none. Is the plan infeasible?")
    customers = np.concatenate(used)
    if customers.min() < 1 or len(np.unique(customers)) < len(customers):
        raise ValueError("routes must hold customers from 1, each once, and no depot.")
    data = None
    if cost is not None:
        checks.shaped("cost", cost)
        data = {"Cost": np.format_float_positional(np.ravel(cost)[0], trim="-")}
    vrplib.write_solution(path, [route.tolist() for route in used], data)


def _lines(text: str) -> list[str]:
    lines = (" ".join(line.partition("#")[0].split()) for line in text.split("\n"))
    return [line for line in lines if line]


def _check_end(whole: Any) -> None:
    if not whole:
        raise ValueError("it may be cut short, as nothing follows its last number.")


def _parse(text: str) -> Parts:
    """Gives `vrplib` the lines in the one form and order that it reads."""
    entries, sections, name, closed = [], [], "", False
    for line in _lines(text):
        key, colon, value = (x.strip() for x in line.partition(":"))
        if closed:
            raise ValueError(f"{line[:60]!r} comes after EOF.")
        if (key := key.upper()) == "EOF":
            closed = True
        elif key.endswith("_SECTION") and not value:
            # Under another name, it leaves the depots and the weights as they are.
            sections.append(key.replace("_SECTION", " ROWS_SECTION"))
        elif key == "NAME":
            name = value
        elif key == "TYPE":  # a remark may follow
            entries.append(f"TYPE: {value.upper().partition(' ')[0]}")
        elif colon:
            entries += [f"{key}: {value.upper()}"] * (key != "COMMENT")
        elif sections:
            sections.append(f"0 {line}")  # a column for it to drop
        else:
            raise ValueError(
                f"{line[:60]!r} must be 'KEY : value' or a section's name. For "
                "Solomon's format, use read_solomon."
            )
    entries = list(dict.fromkeys(entries))
    titles = [x for x in sections if x[0] != "0"]
    keys = collections.Counter(re.split("[: ]", x)[0] for x in entries)
    keys.update(x.replace(" ROWS", "") for x in titles)
    if twice := [key for key, count in keys.items() if count > 1]:
        raise ValueError(f"it gives {twice[0]} a second value.")
    parts = parse.parse_vrplib("\n".join(entries + sections), False)
    if not closed and "dimension" in parts:
        ended = sections[-1:] and re.search(r"(^| )-1$", sections[-1])
        depots = "DEPOT ROWS_SECTION"
        _check_end(ended if titles[-1:] == [depots] else text[-1].isspace())
        if depots not in titles and parts.get("type") not in ("TSP", "ATSP"):
            raise ValueError("it has neither a DEPOT_SECTION nor EOF. Is it cut short?")
    return parts | {"name": name}


def _numbers(name: str, rows: Any, width: int | None = None) -> np.ndarray:
    """Returns a section's numbers, in rows of a width or else flat."""
    rows = [np.atleast_1d(row).tolist() for row in rows]
    if width and (odd := [x for x in rows if len(x) != width] or [[]] * (not rows)):
        got = " ".join(map(str, odd[0]))[:60]
        raise ValueError(f"a line of {name} must hold {width} numbers, got {got!r}.")
    try:
        values = np.array([x for row in rows for x in row], float)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} must hold numbers: {error}.") from None
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds a NaN, or a number that is too large.")
    return values.reshape(-1, width) if width else values


def _section(parts: Parts, name: str, width: int | None = None) -> np.ndarray:
    title = f"{name.upper()}_SECTION"
    if f"{name} rows" not in parts:
        raise ValueError(f"it has no {title}. Is it cut short?")
    return _numbers(title, parts.pop(f"{name} rows"), width)


def _by_node(parts: Parts, name: str, order: np.ndarray, width: int = 1) -> np.ndarray:
    """Returns a section's rows for these nodes: as integers, if all are whole."""
    rows, title = _section(parts, name, 1 + width), f"{name.upper()}_SECTION"
    if len(rows) != (nodes := len(order)):
        raise ValueError(f"{title} has {len(rows)} lines, but DIMENSION is {nodes}.")
    if len(missing := np.setdiff1d(order + 1, rows[:, 0])):
        raise ValueError(f"{title} must list nodes 1..{nodes}, but lacks {missing[0]}.")
    rows = rows[np.argsort(rows[:, 0]), 1:]
    if width == 1 and (rows < 0).any():
        raise ValueError(f"{title} is negative at node {rows.argmin() + 1}.")
    if name == "time_window" and (late := rows[:, 0] > rows[:, 1]).any():
        raise ValueError(f"{title} closes before it opens at node {late.argmax() + 1}.")
    whole = ((rows % 1 == 0) & (abs(rows) < 2**53)).all()
    return rows[order, 0 if width == 1 else slice(None)].astype(int if whole else float)


def _amount(parts: Parts, key: str, *, whole: bool = False) -> Any:
    """Returns a number of the header, or None. All vehicles may repeat it instead."""
    if f"{key} rows" in parts and key.startswith(("capacity", "vehicles_")):
        values = {*_section(parts, key, 2)[:, 1]}
        if len(values) > 1:
            raise ValueError(f"all vehicles must have the same {key.upper()}.")
        parts[key] = values.pop()
    if (value := parts.pop(key, None)) is None:
        return None
    if isinstance(value, str) or not whole <= value < 1e300 or (whole and value % 1):
        expected = "a whole number from 1" if whole else "a number from 0"
        raise ValueError(f"{key.upper()} must be {expected}, got {str(value)[:60]!r}.")
    return int(value) if whole else float(value)


def _node_order(parts: Parts) -> np.ndarray:
    """Returns the file's nodes, from 0, with the depot first."""
    if (nodes := _amount(parts, "dimension", whole=True)) is None:
        raise ValueError("its header has no DIMENSION. Is it a whole instance?")
    if nodes > _MAX_NODES:
        raise ValueError(f"DIMENSION is {nodes}, and the limit is {_MAX_NODES}.")
    listed = _section(parts, "depot").tolist() if "depot rows" in parts else [1]
    listed = listed[:-1] if listed[-1:] == [-1] else listed
    if len(listed) != 1 or listed[0] not in range(1, nodes + 1):
        raise ValueError(
            f"DEPOT_SECTION must name one of the nodes 1..{nodes}, got {listed[:5]}."
        )
    return np.argsort(np.arange(1, nodes + 1) != listed[0], kind="stable")


def _geometry(
    parts: Parts, order: np.ndarray, rounding: Rounding
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the distances, and the coordinates if there are any."""
    kind, points = parts.pop("edge_weight_type", None), None
    checks.choice("EDGE_WEIGHT_TYPE", kind, (*WEIGHT_TYPES, "EXPLICIT"))
    if "display_data rows" in parts:
        points = 1.0 * _by_node(parts, "display_data", order, 2)
    if "node_coord rows" in parts or kind != "EXPLICIT":
        spatial = "3D" in kind or parts.get("node_coord_type") == "THREED_COORDS"
        points = 1.0 * _by_node(parts, "node_coord", order, 2 + spatial)
    if kind == "EXPLICIT":
        listing = _section(parts, "edge_weight"), parts.get("edge_weight_format")
        distances = _edge_weights.from_listing(*listing, len(order))
        return distances[np.ix_(order, order)] if order[0] else distances, points
    if "edge_weight rows" in parts:
        raise ValueError(f"it has an EDGE_WEIGHT_SECTION, but its type is {kind}.")
    assert points is not None
    used = points[:, : 2 + ("3D" in kind)]
    return _edge_weights.from_coordinates(used, kind, rounding), points


def _instance(path: _text.Path, parts: Parts, rounding: Rounding) -> RoutingInstance:
    def warn(text: str) -> None:
        warnings.warn(f"{path}: {text}", stacklevel=4)

    def optional(name: str, width: int) -> Any:
        return _by_node(parts, name, order, width) if f"{name} rows" in parts else None

    order = _node_order(parts)
    if parts.get("type") in ("TSP", "ATSP") and "demand rows" not in parts:
        parts = {"vehicles": 1, "capacity": 1} | parts
        parts["demand rows"] = np.c_[order + 1, 0 * order]
    if (capacity := _amount(parts, "capacity")) is None:
        raise ValueError("its header has no CAPACITY. Is it a whole instance?")
    rounds = parts.get("edge_weight_type") not in ("EXPLICIT", "EXACT_2D", "EXACT_3D")
    demands = _by_node(parts, "demand", order)
    distances, coordinates = _geometry(parts, order, rounding)
    if (kind := parts.pop("type", "CVRP")) in ("OVRP", "OVRPTW"):
        distances[:, 0] = 0
    elif kind not in _CLOSED:
        warn(f"read_vrplib reads the TYPE {kind} as a CVRP.")
    service, common = optional("service_time", 1), _amount(parts, "service_time")
    limits = [_amount(parts, key) for key in ("distance", "vehicles_max_duration")]
    instance = RoutingInstance(
        name=parts.pop("name"),
        distances=distances,
        demands=demands,
        capacity=capacity,
        coordinates=coordinates,
        max_duration=min(filter(None, limits), default=None),  # some write 0 for none
        service_time=(common or 0.0) if service is None else 1.0 * service,
        max_vehicles=_amount(parts, "vehicles", whole=True),
        time_windows=optional("time_window", 2),
        fixed_cost=_amount(parts, "vehicles_fixed_cost"),
    )
    if ignored := sorted(parts.keys() - _IDLE):
        names = ", ".join(ignored).replace(" rows", "_section").upper()
        warn(f"read_vrplib ignores {names}.")
    if limits[0] and (limits[1] or instance.time_windows is not None):
        warn("DISTANCE is read as a limit on the duration, which includes waiting.")
    if demands[0]:
        warn("the depot has a demand, which no route serves. Is it the right node?")
    if rounds and rounding == "nearest" and distances.max() <= 2:
        warn("every distance rounds to 0, 1 or 2. Pass rounding='none'.")
    return instance
