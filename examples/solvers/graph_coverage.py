"""Picks 50 nodes that reach most of a graph, by AAPGA, plain ascent and greedy choice.

The graph is random, or an edge list such as SNAP's email-Eu-core.
"""

import pathlib
import sys

import _graphs
import jax
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import sets, solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="an edge list, with two integers on a line")
    options = parser.parse_args()
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    path, limit = options.data, sets.Cardinality(50)
    graph = _graphs.neighborhoods(path) if path else _graphs.random_cover(1000)
    function = solvers.probabilistic_coverage(0.5 * graph)
    greedy = solvers.maximize_submodular(function, limit, method="greedy")
    print(f"greedy {greedy.value:.2f}")
    axes.axhline(float(greedy.value), color="gray", label="greedy subset")
    for method in ("aapga",) if options.quick else ("aapga", "pga"):
        found = solvers.maximize_submodular(
            function,
            limit,
            key=jax.random.key(0),
            method=method,
            history=True,
            progress=True,
        )
        print(f"{method:7}{found.value:.2f} of at most {found.upper_bound:.2f}")
        assert found.history is not None
        axes.plot(np.arange(1000) + 1, found.history.value, label=method.upper())
    axes.set(xlabel="step", ylabel="value of the relaxation")
    axes.legend()
    save_figure("graph_coverage", figure)


if __name__ == "__main__":
    main()
