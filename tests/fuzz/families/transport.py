"""`exact_wp`, against SciPy's assignment in two clusters that exchange no mass.

One factor scales all coordinates, as one for each would change the metric. The rows'
factor scales the masses.
"""

import functools

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from jaxopt_suite import Status, transport
from tests.fuzz.harness import Family

HALF = 6


def _draw(rng, units, dtype, *, on_host=False):
    x, y = rng.normal(size=(2, 2, HALF, 2))
    sizes = np.array([1, units.block()])[:, None, None]
    apart, unit = np.array([0, 100])[:, None, None], units.unknowns()
    origin = units.origin(2) * (1000 if on_host else 1)
    x, y = (unit * (sizes * (z + apart) + origin).reshape(-1, 2) for z in (x, y))
    mass = np.full(2 * HALF, units.rows())
    data = {"x": x, "y": y, "mass": mass, "p": np.array(rng.choice([1, 2, 3.5]))}
    if on_host:  # as bits, which the harness does not round
        data |= {"x": x.view(np.uint32), "y": y.view(np.uint32)}
    return data, None


def _points(data):
    points = data["x"], data["y"]
    return [x.view(float) if x.dtype == np.uint32 else x for x in points]


def _solve(data):
    def value(x):
        found = transport.exact_wp(
            x, data["y"], data["mass"], data["mass"], p=data["p"]
        )
        return found.value, found

    gradient, found = jax.grad(value, has_aux=True)(data["x"])
    return found.status, found.value, found.x, gradient


def _solve_on_host(data):
    found = transport.exact_wp(*_points(data), data["mass"], data["mass"], p=data["p"])
    return found.status, found.value, found.x, None


def _judge(data, truth, found):
    status, value, (rows, columns, mass), gradient = found
    if status != Status.SOLVED:
        assert status == Status.STALLED, Status(status)
        return False
    eps, p, each = np.finfo(value.dtype).eps, float(data["p"]), float(data["mass"][0])
    x, y = (z.astype(float) for z in _points(data))
    costs = np.linalg.norm(x[:, None] - y, axis=2) ** p
    plan = np.zeros_like(costs)
    np.add.at(plan, (rows, columns), mass.astype(float) / each)
    assert np.allclose([plan.sum(0), plan.sum(1)], 1, 0, 20 * eps), "mass is lost"
    total = 0
    for part in slice(HALF), slice(HALF, None):
        own = costs[part, part]
        least, cost = own[linear_sum_assignment(own)].sum(), (plan * costs)[part].sum()
        assert cost <= least * (1 + 50 * p * eps), f"a cluster pays {cost} for {least}"
        total += each * least
    best = total ** (1 / p)
    assert abs(value - best) <= 50 * eps * best, f"the value is {value}, not {best}"
    if gradient is not None:
        moves = x[:, None] - y
        lengths = np.maximum(np.linalg.norm(moves, axis=2, keepdims=True), 1e-300)
        slopes = (lengths / best) ** (p - 1) * moves / lengths
        want = each * (plan[..., None] * slopes).sum(1)
        allowed = 100 * p * eps * np.linalg.norm(want, axis=1, keepdims=True) + 1e-25
        assert (abs(gradient - want) <= allowed).all(), "the gradient is off"
    return True


FAMILIES = [
    Family(
        name="transport.exact_wp:two clusters",
        draw=_draw,
        solve=_solve,
        judge=_judge,
        floor={"float32": 0.999, "float64": 0.999},
    ),
    Family(
        name="transport.exact_wp:map coordinates in float64",
        draw=functools.partial(_draw, on_host=True),
        solve=_solve_on_host,
        judge=_judge,
        floor={"float32": 0.999},
        contract=False,
        batch=None,
    ),
]
