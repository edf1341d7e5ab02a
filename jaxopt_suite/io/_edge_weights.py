"""TSPLIB's distances (Reinelt, 1995), of which `vrplib` has a few and rounds none."""

from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist

from jaxopt_suite._core import checks

Rounding = Literal["nearest", "none", "dimacs"]
ROUNDINGS = "nearest", "none", "dimacs"

_METRICS = {"MAN": "cityblock", "MAX": "chebyshev"}
# Those that do not go to the nearest integer.
_ROUNDED: dict[str, Any] = {
    "CEIL": np.ceil,
    "ATT": np.ceil,
    "FLOOR": np.floor,
    "EXACT": np.asarray,
    "GEO": lambda d: np.floor(d + 1) - np.eye(len(d)),
}
_NORMS = "EUC", "CEIL", "FLOOR", "EXACT", "MAN", "MAX"
WEIGHT_TYPES = (*(f"{x}_{d}D" for x in _NORMS for d in (2, 3)), "ATT", "GEO")
_TRIANGLES = [
    f"{side}{diagonal}_{order}"
    for side in ("LOWER", "UPPER")
    for diagonal in ("", "_DIAG")
    for order in ("ROW", "COL")
]
# TSPLIB's own, on which its optimal values rest.
_PI, _EARTH_RADIUS = 3.141592, 6378.388


def from_coordinates(points: np.ndarray, kind: str, rounding: Rounding) -> np.ndarray:
    """Returns the distances of a weight type."""
    norm = kind.partition("_")[0]
    if norm == "GEO":
        distances = _great_circles(points)
    else:
        metric: Any = _METRICS.get(norm, "sqeuclidean")
        distances = cdist(points, points, metric)
        if norm not in _METRICS:
            distances = np.sqrt(distances / 10 if norm == "ATT" else distances)
    if rounding == "nearest":
        return _ROUNDED.get(norm, lambda d: np.floor(d + 0.5))(distances)
    return np.floor(10 * distances) / 10 if rounding == "dimacs" else distances


def _great_circles(points: np.ndarray) -> np.ndarray:
    """Takes latitudes and longitudes as degrees.minutes, and returns kilometres."""
    minutes, degrees = np.modf(points)
    latitude, longitude = (_PI * (degrees + 5 * minutes / 3) / 180).T
    east = np.cos(longitude[:, None] - longitude)
    cosines = (1 + east) * np.cos(latitude[:, None] - latitude)
    cosines -= (1 - east) * np.cos(latitude[:, None] + latitude)
    return _EARTH_RADIUS * np.arccos(np.clip(cosines / 2, -1, 1))


def from_listing(weights: np.ndarray, layout: Any, nodes: int) -> np.ndarray:
    """Returns the matrix whose entries an EDGE_WEIGHT_FORMAT lists."""
    checks.choice("EDGE_WEIGHT_FORMAT", layout, ("FULL_MATRIX", *_TRIANGLES))
    listed = np.ones((nodes, nodes), bool)
    if layout in _TRIANGLES:
        listed = np.tri(nodes, k=0 if "DIAG" in layout else -1, dtype=bool)
        # One triangle by columns is the other by rows.
        if layout.startswith("UPPER") != layout.endswith("COL"):
            listed = listed.T
    if len(weights) != listed.sum():
        raise ValueError(
            f"EDGE_WEIGHT_SECTION has {len(weights)} numbers, but {layout} with "
            f"DIMENSION {nodes} needs {listed.sum()}."
        )
    distances = np.zeros((nodes, nodes))
    distances.T[listed] = weights
    distances[listed] = weights
    return distances
