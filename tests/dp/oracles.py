"""Slow, plain answers that share no code with the package."""

import itertools

import numpy as np
import vrplib

from jaxopt_suite import io
from tests.support import data_path


def routes_cost(
    routes,
    demands,
    distances,
    capacity,
    penalty=None,
    max_vehicles=None,
    max_duration=None,
    service_time=0.0,
    time_windows=None,
    fixed_cost=0.0,
):
    if max_vehicles is not None and len(routes) > max_vehicles:
        return np.inf
    service = np.broadcast_to(service_time, len(distances))
    total = 0.0
    for route in map(list, routes):
        length = sum(
            float(distances[arc]) for arc in itertools.pairwise([0, *route, 0])
        )
        if max_duration is not None and length + service[route].sum() > max_duration:
            return np.inf
        if time_windows is not None:
            duration = least_duration(route, distances, service, time_windows)
            if duration > min(1e30, 1e30 if max_duration is None else max_duration):
                return np.inf
        excess = sum(float(demands[node]) for node in route) - capacity
        if excess > 0:
            total += np.inf if penalty is None else penalty * excess
        total += length + fixed_cost
    return total


def least_duration(route, distances, service, windows):
    """Drives the route at each whole time of departure."""
    leaves = np.arange(windows[0, 0], windows[:, 0].max() + 1, dtype=float)
    time = leaves.copy()
    for before, node in itertools.pairwise([0, *route, 0]):
        time = np.maximum(time + distances[before, node], windows[node, 0])
        time[time > windows[node, 1]] = np.inf
        time += service[node] if node else 0
    return (time - leaves).min()


def brute_force_split(tour, demands, *problem, **limits):
    """Tries every set of cuts."""
    return min(
        routes_cost(
            np.split(tour, np.flatnonzero(cuts) + 1), demands, *problem, **limits
        )
        for cuts in itertools.product((0, 1), repeat=len(tour) - 1)
    )


def best_known(name):
    """Returns a CVRPLIB instance, its best-known routes as one tour, and their cost."""
    rounding = "none" if name.startswith("CMT") else "nearest"
    instance = io.read_vrplib(data_path(f"cvrplib/{name}.vrp"), rounding=rounding)
    solution = vrplib.read_solution(data_path(f"cvrplib/{name}.sol"))
    return instance, np.concatenate(solution["routes"]), solution["cost"]


def inventory_plan_cost(option, demands, detours, slacks, **customer):
    """Plays one scenario's options, and returns the cost, deliveries and stocks."""
    level, cost, quantities, stocks = customer["initial_level"], 0.0, [], []
    for t, (r, demand) in enumerate(zip(option, demands, strict=True)):
        quantity = customer["max_level"] - level if r >= 0 else 0
        if r >= 0:
            cost += detours[t][r]
            if quantity > slacks[t][r]:
                cost += customer["penalty"] * (quantity - slacks[t][r])
            cost -= customer["supplier_holding_cost"] * (len(demands) - t) * quantity
        level += quantity - demand
        cost += customer["stockout_cost"] * max(-level, 0)
        level = max(level, 0)
        cost += customer["holding_cost"] * level
        quantities.append(quantity)
        stocks.append(level)
    return cost, quantities, stocks


def best_inventory_cost(demands, detours, slacks, first=None, **customer):
    """Tries every choice of options, with the first day's fixed if it is given."""
    choices = [range(-1, np.shape(detours)[1])] * len(demands)
    if first is not None:
        choices[0] = [first]
    return min(
        inventory_plan_cost(option, demands, detours, slacks, **customer)[0]
        for option in itertools.product(*choices)
    )


def delivery_total(routes, demands, distances, capacity, **data):
    """Drives one scenario's padded routes (days, vehicles, n), and sums the costs."""
    top, holding, stockout, stock = (
        np.broadcast_to(data[name], len(distances)).astype(float)
        for name in ("max_level", "holding_cost", "stockout_cost", "initial_level")
    )
    total, supplier = 0.0, data.get("supplier_level", 0)
    for day, demand in zip(routes, demands, strict=True):
        visited = [node for route in day for node in route if node]
        assert len(set(visited)) == len(visited)
        supplier += data.get("production", 0)
        for route in day:
            stops = [node for node in route if node]
            if stops:
                total += sum(
                    distances[arc] for arc in itertools.pairwise([0, *stops, 0])
                )
            load = (top - stock)[stops].sum()
            if load > capacity * (1 + 1e-6):
                total += data.get("penalty", np.inf) * (load - capacity)
            stock[stops] = top[stops]
            supplier -= load
        total += stockout[1:] @ np.maximum(demand - stock, 0)[1:]
        stock = np.maximum(stock - demand, 0)
        total += (
            holding[1:] @ stock[1:] + data.get("supplier_holding_cost", 0) * supplier
        )
    return total
