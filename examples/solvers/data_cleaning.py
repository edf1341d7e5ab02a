"""Finds wrong labels by learning a weight for each training image, with F2SA-2.

Of 800 of scikit-learn's digits, 40% get a wrong label. 200 clean ones steer the
weights, and the rest test. The inner unknown is an Equinox model.
"""

import pathlib
import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import sklearn.datasets
from jax import Array

from jaxopt_suite import solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

Labelled = tuple[Any, Any]
RIDGE = 1e-3


def losses(model: eqx.nn.Linear, data: Labelled) -> Array:
    logits = jax.vmap(model)(data[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, data[1])


def clean_loss(scores: Array, model: Any, noisy: Labelled, clean: Labelled) -> Array:
    return losses(model, clean).mean()


def weighted_loss(scores: Array, model: Any, noisy: Labelled, clean: Labelled) -> Array:
    ridge = RIDGE * optax.tree.norm(model, squared=True)
    return (jax.nn.sigmoid(scores) * losses(model, noisy)).mean() + ridge


def experiment(steps: int, seed: int = 0) -> tuple[dict[str, float], Any, Any]:
    """Returns test accuracies, the learned weights, and which labels were wrong."""
    rng = np.random.default_rng(seed)
    images, labels = map(np.asarray, sklearn.datasets.load_digits(return_X_y=True))
    images = ((images - images.mean(0)) / 16).astype(np.float32)
    parts = np.split(rng.permutation(len(labels)), [800, 1000])
    train, clean, test = ((images[part], labels[part]) for part in parts)
    wrong = np.arange(800) < 320
    noisy = train[0], (train[1] + wrong * rng.integers(1, 10, 800)) % 10
    model = eqx.nn.Linear(64, 10, key=jax.random.key(seed))

    found = solvers.solve_bilevel(
        clean_loss,
        weighted_loss,
        np.zeros(800),
        model,
        args=(noisy, clean),
        inner_optimizer=optax.sgd(1.0, momentum=0.8),
        outer_optimizer=optax.adam(0.1),
        nu=0.01,
        num_steps=steps,
        progress=True,
    ).check()

    @jax.jit
    def accuracy(scores: Array) -> Array:
        """Trains afresh on both sets, with these scores for the noisy one."""
        both = jax.tree.map(lambda *x: jnp.concatenate(x), noisy, clean)
        scores = jnp.append(scores, jnp.full(200, jnp.inf))

        def step(_: Array, model: Any) -> Any:
            gradient = jax.grad(weighted_loss, 1)(scores, model, both, clean)
            return optax.tree.add_scale(model, -3.0, gradient)

        fitted = jax.lax.fori_loop(0, 5 * steps, step, model)
        return (jax.vmap(fitted)(test[0]).argmax(1) == test[1]).mean()

    choices = {
        "all labels trusted": np.full(800, np.inf),
        "the clean set alone": np.full(800, -np.inf),
        "learned weights": found.x,
        "wrong labels known": np.where(wrong, -np.inf, np.inf),
    }
    results = {name: float(accuracy(scores)) for name, scores in choices.items()}
    return results, np.asarray(jax.nn.sigmoid(found.x)), wrong


def main() -> None:
    parser = command_line(__doc__)
    results, weights, wrong = experiment(20 if parser.parse_args().quick else 200)
    print("Test accuracy")
    print(*(f"  {name:22}{share:.3f}" for name, share in results.items()), sep="\n")
    flagged = weights < 0.5
    print(f"Flagged {flagged[wrong].mean():.0%} of the wrong labels", end=" ")
    print(f"and {flagged[~wrong].mean():.0%} of the right ones.")
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    axes.hist(
        [weights[~wrong], weights[wrong]], 20, label=["right label", "wrong label"]
    )
    axes.set(xlabel="learned weight", ylabel="training images")
    axes.legend(loc="upper center")
    save_figure("data_cleaning", figure)


if __name__ == "__main__":
    main()
