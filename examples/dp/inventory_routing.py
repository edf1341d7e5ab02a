"""Whom to supply today, when the demand is uncertain.

Plans the first day for many scenarios and for the mean demand, and compares the two on
fresh scenarios, in which the later days adapt.
"""

import pathlib
import sys
from typing import Any

import _inventories
import jax
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import dp, io, plot

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def experiment(
    instance: io.InventoryInstance,
    problem: dict[str, Any],
    *,
    scenarios: int,
    steps: int,
    seed: int = 0,
    progress: bool = False,
) -> dict[str, dp.InventoryRoutingSolution]:
    """Returns what becomes of each plan's first day on fresh scenarios."""
    training, fresh = np.split(
        _inventories.draw_demands(seed, instance, 2 * scenarios), 2
    )
    # As many copies as the other has scenarios, so that both searches do the same work.
    mean = np.broadcast_to(instance.demands.astype(np.float32), training.shape)
    train_key, test_key = jax.random.split(jax.random.key(seed))
    options = problem | {"max_steps": steps, "progress": progress}
    results = {}
    for name, demands in {"many scenarios": training, "mean demand": mean}.items():
        today = (
            dp.optimize_inventory_routing(demands, **options, key=train_key).check().x
        )
        results[name] = dp.optimize_inventory_routing(
            fresh, **options, key=test_key, first_day=today
        ).check()
    return results


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--data", help="a .dat file; without it an instance is generated"
    )
    parser.add_argument("--vehicles", type=int, help="if the file does not say")
    parser.add_argument(
        "--stockout",
        type=float,
        default=500,
        help="a lost unit's price, in days of holding",
    )
    options = parser.parse_args()
    try:
        instance = io.read_irp(options.data) if options.data else None
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    instance = instance or _inventories.generate(
        *((10, 4) if options.quick else (30, 6))
    )
    results = experiment(
        instance,
        _inventories.problem(instance, options.stockout, options.vehicles),
        scenarios=16 if options.quick else 128,
        steps=20 if options.quick else 100,
        progress=True,
    )

    for name, result in results.items():
        visits = sum(map(len, result.day_routes()))
        print(f"{name:>15}: {visits:3} visits today, {dp.saa_estimate(result.costs)}")
    ours, theirs = results.values()
    print(f"     difference: {dp.saa_estimate(ours.costs, baseline=theirs.costs)}")

    figure, axes = plt.subplots(2, 3, figsize=(12, 7.5), layout="constrained")
    differs = abs(np.asarray(ours.quantity - theirs.quantity)[0, 0])
    customer = 1 + int(differs[1:].argmax())
    for row, (name, result) in zip(axes, results.items(), strict=True):
        for ax, day in zip(row, (0, min(1, instance.num_days - 1)), strict=False):
            plot.routes(instance.coordinates, result.day_routes(day), ax=ax)
            ax.set_title(f"{name}: day {day}" + ", in one scenario" * day)
        stock, quantity = result.stock[..., customer], result.quantity[..., customer]
        plot.stock_levels(stock, quantity, ax=row[2]).set_title(f"customer {customer}")
    save_figure("inventory_routing", figure)


if __name__ == "__main__":
    main()
