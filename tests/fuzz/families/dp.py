"""`split` and `optimize_tour`, against enumeration in Python's integers.

Loads are whole numbers, and some route misses the capacity by 0 or 1. The unknowns'
factor scales the distances, the rows' factor the loads, the origin adds to each load,
and the block is one customer with a load and a distance that are 1e6 times larger.
"""

import functools
import itertools

import jax
import numpy as np

from jaxopt_suite import Status, dp
from tests.fuzz.harness import Family


def _draw(rng, units, dtype, *, n, most=2**31, timed=False):
    points = rng.normal(size=(n + 1, 2))
    points[rng.integers(1, n + 1)] *= units.block() ** 0.5
    distances = np.linalg.norm(points[:, None] - points, axis=2) * units.unknowns()
    demands = rng.uniform(1, 10, n + 1) * 1e5 * units.rows() + 1e4 * abs(units.origin())
    demands[rng.integers(1, n + 1)] *= units.block()
    demands = np.ceil(demands * min(1, most / (1.01 * demands.sum()))).astype(np.int64)
    tour, first = 1 + rng.permutation(n), rng.integers(n - 2)
    route = tour[first : first + rng.integers(2, 4)]
    capacity = max(demands[route].sum() - rng.integers(2), demands[1:].max())
    kind = np.int32 if most <= 2**31 else np.int64
    data = {"demands": demands.astype(kind), "capacity": np.asarray(capacity, kind)}
    if timed:
        distances = np.ceil(distances / distances.max() * 10 ** rng.uniform(3, 8.5))
        distances = distances.astype(np.int32)
        length = sum(int(distances[x]) for x in itertools.pairwise([0, *route, 0]))
        limit = max(length - rng.integers(2), 2 * distances[0].max())
        data |= {"max_duration": np.int32(limit), "capacity": kind(demands.sum())}
    return data | {"distances": distances, "tour": tour.astype(np.int32)}, None


def _route_cost(data, route, penalty):
    """Returns the cost and the excess load."""
    length = sum(
        data["distances"][x].item() for x in itertools.pairwise([0, *route, 0])
    )
    excess = max(sum(int(data["demands"][i]) for i in route) - int(data["capacity"]), 0)
    late = length > data.get("max_duration", np.inf)
    return np.inf if late else length + (excess and excess * penalty), excess


def _least_cost(data, tour, penalty=np.inf, fleet=None):
    """The textbook recursion, with one layer for each vehicle."""
    n = len(tour)
    costs = {
        (p, i): _route_cost(data, tour[p:i], penalty)[0]
        for p, i in itertools.combinations(range(n + 1), 2)
    }
    best = [0] + [np.inf] * n
    for _ in range(fleet or n):
        best = [0] + [
            min(best[p] + costs[p, i] for p in range(i)) for i in range(1, n + 1)
        ]
    return best[n]


def _penalty(data):
    return data["distances"][0, 1] / 4


def _solve_split(data, *, soft=False, **settings):
    if not soft:
        found = dp.split(**data, return_routes=True, **settings)
        return found.cost, found.starts, None

    def cost(penalty):
        found = dp.split(**data, penalty=penalty, return_routes=True, **settings)
        return found.cost, found

    slope, found = jax.grad(cost, has_aux=True)(_penalty(data))
    return found.cost, found.starts, slope


def _assert_equal(cost, least, data):
    """The distances' rounding is all that may differ."""
    eps = np.finfo(cost.dtype).eps
    allowed = 8 * len(data["tour"]) * eps * (least + float(data["distances"].max()))
    assert cost == least or abs(cost - least) <= allowed < np.inf, (
        f"{cost}, not {least}"
    )


def _judge_split(data, truth, found, fleet=None):
    cost, starts, slope = found
    penalty = np.inf if slope is None else float(_penalty(data))
    least = _least_cost(data, data["tour"], penalty, fleet)
    _assert_equal(cost, least, data)
    if least < np.inf:
        routes = np.split(data["tour"], np.flatnonzero(starts))[1:]
        paid, excess = np.sum([_route_cost(data, x, penalty) for x in routes], 0)
        _assert_equal(cost, paid, data)
        assert slope is None or abs(slope - excess) <= 1e-6 * excess, "a wrong slope"
    return True


def _solve_tour(data, **settings):
    problem = data["demands"][None], data["distances"], data["capacity"]
    found = dp.optimize_tour(*problem, key=jax.random.key(0), max_steps=20, **settings)
    return found.status, found.value, found.x


def _judge_tour(data, truth, found, fleet=None):
    """The value must be the tour's. A heuristic may miss the optimum, which counts."""
    status, value, tour = found
    cost = _least_cost(data, tour, fleet=fleet)
    _assert_equal(value, cost, data)
    assert status == (Status.FINISHED if cost < np.inf else Status.INFEASIBLE)

    @functools.cache
    def route(customers):
        orders = itertools.permutations(customers)
        return min(_route_cost(data, x, np.inf)[0] for x in orders)

    def least(rest, vehicles):
        if not rest or not vehicles:
            return np.inf if rest else 0
        return min(
            route((rest[0], *others))
            + least([x for x in rest[1:] if x not in others], vehicles - 1)
            for size in range(len(rest))
            for others in itertools.combinations(rest[1:], size)
        )

    best = least(sorted(tour.tolist()), fleet or len(tour))
    return None if best == np.inf else cost <= best * (1 + 1e-5)


def _family(name, draw, solve, judge, floor=1.0, **settings):
    settings = {
        "floor": {"float32": floor, "float64": floor},
        "contract": False,
    } | settings
    return Family(name=name, draw=draw, solve=solve, judge=judge, **settings)


_eight, _five = (functools.partial(_draw, n=n) for n in (8, 5))
FAMILIES = [
    _family("dp.split:hard", _eight, _solve_split, _judge_split, contract=True),
    _family(
        "dp.split:soft, four vehicles",
        _eight,
        functools.partial(_solve_split, soft=True, max_vehicles=4),
        functools.partial(_judge_split, fleet=4),
    ),
    _family(
        "dp.split:whole durations",
        functools.partial(_eight, timed=True),
        _solve_split,
        _judge_split,
    ),
    _family(
        "dp.split:concrete, beyond 32 bits",
        functools.partial(_eight, most=2**45),
        _solve_split,
        _judge_split,
        batch=None,
    ),
    _family(
        "dp.optimize_tour:concrete", _five, _solve_tour, _judge_tour, 0.99, batch=None
    ),
    _family(
        "dp.optimize_tour:two vehicles",
        _five,
        functools.partial(_solve_tour, max_vehicles=2),
        functools.partial(_judge_tour, fleet=2),
        0.9,
    ),
]
