"""Tunes one ridge weight for each feature of a logistic regression, by F2SA-p.

Even rows train and odd rows validate. The baselines are the best single weight, and the
same descent on exact hypergradients. The data is scikit-learn's breast cancer set, or a
two-class file in LIBSVM's format.
"""

import pathlib
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.special
from _libsvm import signed_rows
from jax import Array
from tqdm import tqdm

from jaxopt_suite import solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

START, RATE = np.log(0.1), 0.05
Rows = np.ndarray | Array  # features times the label, which is +1 or -1


def load(path: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training rows and the validation rows."""
    rows = signed_rows(path, standardize=True)
    return rows[::2], rows[1::2]


def validation_loss(x: Array, y: Array, train: Rows, valid: Rows) -> Array:
    return jax.nn.softplus(-valid @ y).mean()


def training_loss(x: Array, y: Array, train: Rows, valid: Rows) -> Array:
    return jax.nn.softplus(-train @ y).mean() + jnp.exp(x) @ y**2 / 2


def minibatch(key: Array, train: Array, valid: Array) -> tuple[Array, ...]:
    pairs = zip(jax.random.split(key), (train, valid), strict=True)
    return tuple(jax.random.choice(key, rows, (64,)) for key, rows in pairs)


def exact(
    x: np.ndarray, train: np.ndarray, valid: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the true outer objective and its gradient, by Newton's method."""
    y, weights, hessian = np.zeros(len(x)), np.exp(x), np.eye(len(x))
    for _ in range(15):
        wrong = scipy.special.expit(-train @ y)
        bends = wrong * (1 - wrong)
        hessian = train.T * bends @ train / len(train) + np.diag(weights)
        y -= np.linalg.solve(hessian, weights * y - wrong @ train / len(train))
    slope = -scipy.special.expit(-valid @ y) @ valid / len(valid)
    gradient = -weights * y * np.linalg.solve(hessian, slope)
    return np.logaddexp(0, -valid @ y).mean(), gradient


def tune(
    data: tuple[np.ndarray, np.ndarray], steps: int, order: int, shared: bool
) -> float:
    """Returns the true objective that F2SA-p ends at, as the mean of three seeds."""
    size = data[0].shape[1]

    def run(key: Array) -> Array:
        return solvers.solve_bilevel(
            validation_loss,
            training_loss,
            np.full(size, START),
            np.zeros(size),
            args=data,
            sample_fn=minibatch,
            key=key,
            inner_optimizer=0.3,
            outer_optimizer=RATE,
            num_steps=steps,
            order=order,
            shared_batches=shared,
        ).x

    ends = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 3))
    return float(np.mean([exact(np.asarray(x, float), *data)[0] for x in ends]))


def biases(
    data: tuple[np.ndarray, np.ndarray], order: int, nus: Sequence[float]
) -> list[float]:
    """Returns the hypergradient's relative error, with the inner problems solved."""
    x = np.full(data[0].shape[1], START)
    true, errors = exact(x, *data)[1], []
    rate = 2 * len(data[0]) / float(np.linalg.norm(data[0], 2)) ** 2
    for nu in nus:
        with jax.enable_x64(True):
            method = solvers.F2SA(
                validation_loss,
                training_loss,
                inner_optimizer=rate,
                inner_steps=2500,
                order=order,
                nu=nu,
            )
            _, info = method.step(method.init(x, 0 * x), args=data)
        errors.append(np.linalg.norm(np.asarray(info.hypergradient) - true))
    return [float(error / np.linalg.norm(true)) for error in errors]


def baselines(data: tuple[np.ndarray, np.ndarray], steps: int) -> dict[str, float]:
    x = np.full(data[0].shape[1], START)
    results = {"the start": exact(x, *data)[0]}
    results["the best single weight"] = min(
        exact(x + t, *data)[0] for t in np.arange(-5, 2, 0.25)
    )
    for _ in range(steps):
        gradient = exact(x, *data)[1]
        x = x - RATE * gradient / np.linalg.norm(gradient)
    return results | {"exact hypergradients": exact(x, *data)[0]}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a two-class file in LIBSVM's format")
    options = parser.parse_args()
    data, nus = load(options.data), (0.1, 0.05, 0.025)
    steps = 100 if options.quick else 1000
    results = baselines(data, steps)
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for order in tqdm((2,) if options.quick else (1, 2, 3, 4)):
        axes.loglog(nus, biases(data, order, nus), "o-", label=f"p = {order}")
        for shared in (True,) if options.quick else (True, False):
            name = f"p = {order}, {'shared' if shared else 'separate'} batches"
            results[name] = tune(data, steps, order, shared)
    print(f"Validation loss after {steps} steps")
    print(*(f"  {name:28}{loss:.4f}" for name, loss in results.items()), sep="\n")
    axes.set_xticks(nus, list(map(str, nus)))
    axes.set_xticks([], minor=True)
    axes.set(
        xlabel="spacing of the nodes, nu", ylabel="relative error of the hypergradient"
    )
    axes.legend()
    save_figure("feature_weights", figure)


if __name__ == "__main__":
    main()
