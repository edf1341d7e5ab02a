"""A knapsack as a layered graph: a stage for each item, a state for each weight.

What is a knapsack worth, if it is packed once the uncertain values are known?
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import dp, plot

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def pack(values: np.ndarray, weights: np.ndarray, capacity: int) -> dp.LayeredResult:
    """Returns minus each scenario's best value; `actions` is 1 for an item taken."""
    used, take = jnp.arange(capacity + 1), jnp.arange(2)

    def item(t: jax.Array, values: jax.Array, weights: jax.Array) -> dp.TransitionTable:
        after = used[:, None] + take * weights[t]
        cost = jnp.where(after <= capacity, -take * values[t], jnp.inf)
        return dp.TransitionTable(after, cost)

    empty = jnp.where(used == 0, 0.0, jnp.inf)
    return dp.layered_dp(
        empty,
        item,
        num_stages=len(weights),
        scenarios=values,
        args=(weights,),
        return_path=True,
    )


def greedy(values: np.ndarray, weights: np.ndarray, capacity: int) -> np.ndarray:
    """Takes whatever still fits, in the order of value for weight."""
    total, room = np.zeros(len(values)), np.full(len(values), capacity)
    for items in np.argsort(-values / weights).T:
        fits = weights[items] <= room
        total += fits * values[np.arange(len(values)), items]
        room -= fits * weights[items]
    return total


def main() -> None:
    parser = command_line(__doc__)
    scenarios = 200 if parser.parse_args().quick else 20_000
    rng = np.random.default_rng(0)
    weights, capacity = rng.integers(5, 40, 30), 100
    values = weights * rng.lognormal(0, 0.2, (scenarios, len(weights)))

    result = pack(values, weights, capacity)
    totals = {"exact": -result.cost, "greedy": greedy(values, weights, capacity)}
    for name, total in totals.items():
        print(f"{name:>7}: {dp.saa_estimate(total)}")
    print(f"   gain: {dp.saa_estimate(totals['exact'], baseline=totals['greedy'])}")
    print(
        f"items of the first scenario: {np.flatnonzero(np.asarray(result.actions)[0])}"
    )

    plot.cost_distribution(totals).set_xlabel("value packed")
    save_figure("knapsack")


if __name__ == "__main__":
    main()
