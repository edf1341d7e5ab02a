"""Inventory routing instances with uncertain demand, for the examples."""

from typing import Any

import numpy as np

from jaxopt_suite import io


def generate(customers: int, days: int) -> io.InventoryInstance:
    """Scatters customers who hold two or three days' demand, and start a day short."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 500, (customers + 1, 2))
    demands = np.append(0.0, rng.integers(10, 100, customers))
    max_level = demands * rng.integers(2, 4, customers + 1)
    return io.InventoryInstance(
        distances=np.linalg.norm(points[:, None] - points, axis=-1).round(),
        coordinates=points,
        num_days=days,
        capacity=demands.sum() // 2,
        max_vehicles=3,
        demands=demands,
        max_level=max_level,
        initial_level=max_level - demands,
        holding_cost=np.append(0, rng.uniform(0.01, 0.05, customers)),
        supplier_level=max_level.sum(),
        production=demands.sum(),
        supplier_holding_cost=0.03,
    )


def problem(
    instance: io.InventoryInstance, stockout_ratio: float, vehicles: int | None = None
) -> dict[str, Any]:
    """Returns the arguments of `optimize_inventory_routing`, but for the demands."""
    names = "distances", "capacity", "max_level", "initial_level", "holding_cost"
    names += "supplier_level", "production", "supplier_holding_cost"
    # The standard sets give their fleet 1.5 times the room for a day's production.
    usual = max(round(1.5 * instance.production / instance.capacity), 1)
    return {name: getattr(instance, name) for name in names} | {
        "stockout_cost": stockout_ratio * instance.holding_cost,
        "max_vehicles": vehicles or instance.max_vehicles or usual,
    }


def draw_demands(seed: int, instance: io.InventoryInstance, count: int) -> np.ndarray:
    """Draws each demand between half and one and a half times its nominal value."""
    shape = count, instance.num_days, len(instance.demands)
    factors = np.random.default_rng(seed).uniform(0.5, 1.5, shape)
    return (instance.demands * factors).round().astype(np.float32)
