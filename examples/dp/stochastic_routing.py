"""More scenarios give a better tour.

Optimises a tour on samples of growing size, and scores each on fresh scenarios, beside
the tour that the same search finds for the nominal demands.
"""

import pathlib
import sys
from collections.abc import Sequence

import _instances
import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

from jaxopt_suite import dp, io

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def experiment(
    instance: io.RoutingInstance, sizes: Sequence[int], seeds: int, steps: int
) -> dict[int, np.ndarray]:
    """Returns mean costs in and out of sample by sample size; 0 is the nominal plan."""
    problem = instance.problem
    fresh = _instances.draw_demands(jax.random.key(0), instance, 65_536)
    costs = {}
    for size in tqdm((0, *sizes), desc="sample sizes"):
        runs = []
        for seed in range(1, seeds + 1):
            sample_key, key = jax.random.split(jax.random.key(seed))
            demands = _instances.draw_demands(sample_key, instance, size)
            if size == 0:
                demands = instance.demands[None].astype(np.float32)
            found = dp.optimize_tour(demands, **problem, key=key, max_steps=steps)
            runs.append([found.value, dp.split(found.x, fresh, **problem).cost.mean()])
        costs[size] = np.mean(runs, 0)
    return costs


def main() -> None:
    parser = command_line(__doc__)
    _instances.add_arguments(parser)
    options = parser.parse_args()
    instance = _instances.load(options, 20 if options.quick else 100)
    sizes = (1, 32) if options.quick else (1, 4, 32, 256, 2048)
    costs = experiment(instance, sizes, *((1, 100) if options.quick else (4, 2500)))

    print(f"{instance.name}\n{'scenarios':>10}{'in sample':>12}{'out of sample':>15}")
    for size, (inside, outside) in costs.items():
        print(f"{size or 'nominal':>10}{inside:12.0f}{outside:15.0f}")

    figure, ax = plt.subplots(layout="constrained")
    curves = np.array([costs[size] for size in sizes])
    ax.semilogx(sizes, curves, "o-", label=["in sample", "on fresh scenarios"])
    ax.axhline(costs[0][1], color="0.4", linestyle="--", label="nominal plan, fresh")
    ax.set(xlabel="training scenarios", ylabel="mean cost", title=instance.name)
    ax.legend()
    save_figure("stochastic_routing", figure)


if __name__ == "__main__":
    main()
