"""The solvers on grids, against POT's network simplex on the cells.

The unknowns' factor scales the cells and the rows' factors the densities. The origin is
a background under all densities, and the block a heavy cell that they share.
"""

import functools

import numpy as np

from jaxopt_suite import Status, transport
from tests.fuzz.harness import Family
from tests.transport import oracles

# The share of the objective by which a success may be off: 3% of a distance.
ACCURACY = 0.06


def _density(rng, kind, shape):
    cells = np.moveaxis(np.indices(shape) + 0.5, 0, -1) / max(shape)
    centers = rng.choice(cells.reshape(-1, len(shape)), rng.integers(1, 4))
    radii = np.stack(
        [np.linalg.norm(cells - x, axis=-1) / rng.uniform(0.05, 0.3) for x in centers]
    )
    if kind == "noise":
        return rng.uniform(size=shape) ** rng.uniform(1, 8)
    parts = {"blobs": np.exp(-(radii**2)), "discs": radii < 1, "points": radii == 0}
    return np.tensordot(rng.uniform(0.2, 1, len(radii)), parts[kind], 1)


def _draw(rng, units, dtype, *, shape, count=2, faint=False):
    kinds = rng.choice(["blobs", "discs", "points", "noise"], 2, p=[0.4, 0.3, 0.1, 0.2])
    densities = np.stack([_density(rng, kinds[0], shape) for _ in range(count)])
    densities /= densities.reshape(count, -1).mean(1).reshape(-1, *[1] * len(shape))
    if faint:
        densities += 10 ** rng.uniform(0, 5) * _density(rng, kinds[1], shape)
    densities += abs(units.origin()) ** rng.uniform(0.01, 1)
    densities[:, *rng.integers(shape)] += units.block() ** rng.uniform() - 1
    return {
        "densities": densities * units.rows((count, *[1] * len(shape))),
        "weights": rng.dirichlet(np.full(count, 3)),
        "spacing": np.array(units.unknowns() / max(shape)),
    }, None


def _solve_distance(data):
    found = transport.grid_wasserstein(*data["densities"], spacing=data["spacing"])
    return found.status, found.value**2 / 2, data["densities"][1]


def _solve_barycenter(data):
    found = transport.sobolev_barycenter(**data)
    return found.status, found.value, found.x


def _judge(data, truth, found, weights=None):
    """The dual's bound must nearly meet the exact objective of the density x."""
    status, value, x = found
    weights = data["weights"] if weights is None else weights
    reached = oracles.objective(x, data["densities"], weights)
    value = value / (float(data["spacing"]) * max(x.shape)) ** 2
    # Rounding moves this share of the mass, by at most the grid's length.
    rounding = np.finfo(x.dtype).eps
    if status != Status.FINISHED:
        assert status == Status.MAX_STEPS, Status(status)
        return None if reached < rounding else False
    allowed = ACCURACY * reached + rounding
    assert abs(value - reached) <= allowed, f"the bound is {value}, beside {reached}"
    return True


def _families(label, floor, count=2, **settings):
    solvers = {
        "grid_wasserstein": (2, _solve_distance, [1, 0]),
        "sobolev_barycenter": (count, _solve_barycenter, None),
    }
    return [
        Family(
            name=f"transport.{name}:{label}",
            draw=functools.partial(_draw, count=count, **settings),
            solve=solve,
            judge=functools.partial(_judge, weights=weights),
            floor={"float32": floor, "float64": floor},
            contract=False,
        )
        for name, (count, solve, weights) in solvers.items()
    ]


FAMILIES = [
    *_families("a plane", 0.75, 3, shape=(12, 16)),
    *_families("a line", 0.75, shape=(64,)),
    *_families("faint differences", 0.25, shape=(12, 12), faint=True),
]
