"""What I-CGM and its baselines cost, as the price of choosing clients freely varies.

The problems are quadratics with a non-convex penalty, and a logistic regression with
that penalty on scikit-learn's digits or on a two-class file in LIBSVM's format. Each
method runs at its best of a few settings. Last, I-CGM trains a small network.
"""

import functools
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _data import two_classes
from jax import Array
from tqdm import tqdm

from jaxopt_suite import distributed

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

PRICES = np.geomspace(1, 100, 9)
# The recursive gradient's beta is these multiples of its default.
OURS = {"RG-SAGA": distributed.SAGA(), "RG-SVRG": distributed.SVRG()}
BETAS = 0.5, 1.0, 2.0
# Rates are these shares of 1 / smoothness.
BASELINES: dict[str, Any] = {
    "SCAFFOLD": ("scaffold", 2.0 ** np.arange(-6, 0.5, 0.5)),
    "FedAvg": ("fedavg", 2.0 ** np.arange(-6, 1, 3)),
    "gradient descent": ("gradient_descent", (1.0, 1.5, 1.9)),
}


def penalty(x: Array) -> Array:
    return (x**2 / (1 + x**2)).sum()


def quadratic(x: Array, own: tuple[Array, Array]) -> Array:
    return own[0] @ (x - own[1]) ** 2 / 2 + penalty(x)


def quadratics(seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    bends = np.clip(rng.uniform(0, 110, 200) + rng.uniform(-9, 9, (100, 200)), 1, 100)
    data = bends, rng.uniform(0, 10, bends.shape)
    return {
        "f": quadratic,
        "x0": np.zeros(200),
        "data": data,
        "reduction": 1e-6,
        "clients_per_round": 10,
    }


def margin_loss(outputs: Array, labels: Array, present: Array) -> Array:
    return jax.nn.softplus(-labels * outputs).mean(where=present)


def logistic(x: Array, own: Any) -> Array:
    (features, labels), present = own
    return margin_loss(features @ x, labels, present) + 0.01 * penalty(x)


def ten_clients(path: str | None) -> Any:
    features, labels = two_classes(path)
    order = np.random.default_rng(0).permutation(len(labels))
    return distributed.stack_nodes(
        [(features[i], labels[i]) for i in np.array_split(order, 10)]
    )


def regression(path: str | None) -> dict[str, Any]:
    data = ten_clients(path)
    x0 = np.zeros(data[0][0].shape[-1])
    return {
        "f": logistic,
        "x0": x0,
        "data": data,
        "reduction": 1e-2,
        "clients_per_round": 1,
    }


def ledgers(problem: dict[str, Any], names: Any, seed: int = 0) -> dict[str, Any]:
    """Returns each method's best ledger, or None if it runs out of steps."""
    settings: Any = problem | {"key": jax.random.key(seed)}
    f, x0, data = (problem[name] for name in ("f", "x0", "data"))
    first = jax.vmap(jax.grad(f), (None, 0))(x0, data).mean(0)
    settings |= {
        "rtol": 0,
        "atol": settings.pop("reduction") * float(jnp.linalg.norm(first)),
    }

    def ours(name: str) -> Iterator[distributed.FederatedSolution]:
        share = problem["clients_per_round"] / len(jax.tree.leaves(data)[0])
        for beta in BETAS:
            estimator = distributed.RecursiveGradient(OURS[name], beta=beta * share)
            yield distributed.icgm(**settings, estimator=estimator, max_steps=4000)

    def baseline(name: str) -> Iterator[distributed.FederatedSolution]:
        method, shares = BASELINES[name]
        smoothness = float(distributed.estimate_similarity(f, x0, data).smoothness)
        for share in shares:
            yield distributed.federated_baseline(
                **settings,
                method=method,
                learning_rate=share / smoothness,
                max_steps=4000 if method == "gradient_descent" else 400,
            )

    results = {}
    with jax.enable_x64(True):
        for name in tqdm(names):
            runs = ours(name) if name in OURS else baseline(name)
            solved = [jax.tree.map(int, run.ledger) for run in runs if run.success]
            results[name] = min(solved, key=lambda x: float(x.cost()), default=None)
    return results


def network(path: str | None, budget: float) -> dict[str, float]:
    """Returns the loss of a network of 16 hidden units after the same budget."""
    data = ten_clients(path)
    model = eqx.nn.MLP(
        data[0][0].shape[-1], "scalar", 16, 1, jnp.tanh, key=jax.random.key(0)
    )

    def f(model: Any, own: Any) -> Array:
        (features, labels), present = own
        return margin_loss(jax.vmap(model)(features), labels, present)

    settings: Any = {"key": jax.random.key(0), "max_cost": budget, "rtol": 0}
    run = functools.partial(distributed.federated_baseline, f, model, data, **settings)
    results = {"RG-SAGA": float(distributed.icgm(f, model, data, **settings).value)}
    for name, (method, _) in BASELINES.items():
        rates = 0.03, 0.1, 0.3, 1.0, 3.0
        results[name] = min(
            float(run(method=method, learning_rate=x).value) for x in rates
        )
    return results


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a two-class file in LIBSVM's format")
    options = parser.parse_args()
    names, problems = ["RG-SAGA", "gradient descent"], {"quadratics": quadratics(0)}
    if not options.quick:
        names, problems["logistic"] = [*OURS, *BASELINES], regression(options.data)
    figure, panels = plt.subplots(
        1, len(problems), figsize=(9, 3.6), layout="constrained", squeeze=False
    )
    for axes, (title, problem) in zip(panels[0], problems.items(), strict=True):
        results = ledgers(problem, names)
        print(
            f"{title:20}{'chosen':>8}{'random':>8}{'delegate':>10}{'local calls':>13}"
        )
        for index, (name, ledger) in enumerate(results.items()):
            counts = (
                "{:8}{:8}{:10}{:13}".format(*ledger)
                if ledger
                else "  did not get there"
            )
            print(f"  {name:18}{counts}")
            if ledger:
                axes.loglog(PRICES, ledger.cost(chosen=PRICES), f"C{index}", label=name)
        axes.set(title=title, xlabel="price of a freely chosen round", ylabel="cost")
        axes.legend()
    if not options.quick:
        print("A network's loss after a cost of 300")
        print(
            *(f"  {k:18}{v:8.4f}" for k, v in network(options.data, 300).items()),
            sep="\n",
        )
    save_figure("federated", figure)


if __name__ == "__main__":
    main()
