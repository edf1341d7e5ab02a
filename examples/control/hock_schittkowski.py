"""Hock-Schittkowski problems from their standard starts, beside SciPy's SLSQP."""

import pathlib
import sys
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from _hock_schittkowski import PROBLEMS, Problem
from tqdm import tqdm

from jaxopt_suite import control

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


class Outcome(NamedTuple):
    value: float
    steps: int
    optimal: bool  # reported a success, feasible, and at the published value


def outcome(problem: Problem, x: Any, steps: Any, success: Any) -> Outcome:
    value = float(problem.f(*x))
    broken = [abs(row) for row in (problem.eq(*x) if problem.eq else [])]
    broken += [-row for row in (problem.ineq(*x) if problem.ineq else [])]
    close = abs(value - problem.optimum) <= 1e-6 * max(1, abs(problem.optimum))
    return Outcome(value, int(steps), bool(success and close and max(broken) < 1e-4))


def ours(problem: Problem) -> Outcome:
    found = control.solve_nlp(**problem.arguments())
    return outcome(problem, np.asarray(found.x), found.steps, found.success)


def slsqp(problem: Problem) -> Outcome:
    """With exact gradients, and the better of two tolerances."""
    given = problem.arguments()
    low, high = (
        np.broadcast_to(fill if given[name] is None else given[name], len(given["x0"]))
        for name, fill in (("lb", -np.inf), ("ub", np.inf))
    )

    def negated(fn: Any) -> dict[str, Any]:
        return {
            "fun": jax.jit(lambda x: -fn(x)),
            "jac": jax.jit(jax.jacobian(lambda x: -fn(x))),
        }

    kinds = [kind for kind in ("eq", "ineq") if given[f"{kind}_fn"]]
    settings: Any = {
        "fun": jax.jit(given["f"]),
        "x0": given["x0"].clip(low, high),
        "jac": jax.jit(jax.grad(given["f"])),
        "bounds": list(zip(low, high, strict=True)),
        "constraints": [{"type": x} | negated(given[f"{x}_fn"]) for x in kinds],
        "method": "SLSQP",
    }
    runs = [
        scipy.optimize.minimize(**settings, options={"ftol": ftol, "maxiter": 500})
        for ftol in (1e-7, 1e-10)
    ]
    found = [outcome(problem, x.x, x.nit, x.success) for x in runs]
    return max(found, key=lambda x: x.optimal)


def main() -> None:
    parser = command_line(__doc__)
    jax.config.update("jax_enable_x64", True)
    numbers = [61] if parser.parse_args().quick else list(PROBLEMS)
    results = [(ours(PROBLEMS[x]), slsqp(PROBLEMS[x])) for x in tqdm(numbers)]
    print(
        f"{'':4}{'published':>14}{'solve_nlp':>14}{'steps':>7}{'SLSQP':>15}{'steps':>7}"
    )
    for number, pair in zip(numbers, results, strict=True):
        cells = (f"{x.value:14.7g}{x.steps:7}{' ' if x.optimal else '!'}" for x in pair)
        print(f"{number:<4}{PROBLEMS[number].optimum:14.7g}{''.join(cells)}")
    print("! marks a failure")

    figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
    places = np.arange(len(numbers))
    for side, name in enumerate(("solve_nlp", "SLSQP")):
        found = [pair[side] for pair in results]
        steps = [x.steps if x.optimal else 0 for x in found]
        bars = ax.bar(places + 0.4 * side - 0.2, steps, 0.4, label=name)
        marks = ["" if x.optimal else " failed" for x in found]
        ax.bar_label(bars, marks, rotation=90, color=f"C{side}")
    ax.set_xticks(places, list(map(str, numbers)))
    ax.set(xlabel="Hock-Schittkowski problem", ylabel="steps to the optimum")
    ax.legend()
    save_figure("hock_schittkowski", figure)


if __name__ == "__main__":
    main()
