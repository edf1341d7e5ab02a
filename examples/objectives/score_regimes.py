"""Five means fit the score of one Gaussian: when all arrive, and when only one does.

Each panel is one of the paper's regimes. The last two show the stationary point, and
the rate at which the loss falls while four means run away. The sample-based losses are
then fitted to the whitened iris flowers, beside the sample mean.
"""

import pathlib
import sys

import _starts
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import sklearn.datasets
from tqdm import tqdm

from jaxopt_suite import objectives

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

# The start, its distance, and whether the noise is large.
REGIMES = {
    "tight start at 4": ("tight", 4, False),
    "tight start at 6": ("tight", 6, False),
    "one ahead at 6": ("one_ahead", 6, False),
    "random start at 6": ("random", 6, False),
    "the same, large noise": ("random", 6, True),
}


def descend(name: str, steps: int = 20_000) -> tuple[np.ndarray, float]:
    """Returns the shrunken means' distances over time, and the last loss, in 3-D."""
    regime, distance, noisy = REGIMES[name]
    with jax.enable_x64(True):
        start = _starts.far(regime, 5, 3, distance)
        t = (
            float(objectives.large_noise_threshold(start, np.zeros(3)))
            if noisy
            else 0.0
        )
        found = objectives.fit_score(
            start, np.zeros(3), t, num_steps=steps, record_every=steps // 200
        ).check()
    distances = np.linalg.norm(np.array(found.trajectory), axis=2)
    return np.exp(-t) * distances, float(found.value)


def decay(steps: int = 200_000) -> tuple[np.ndarray, float]:
    """Returns the loss every 100 steps in 1-D, and its late log-log slope."""
    with jax.enable_x64(True):
        start = _starts.far("tight", 5, 1, 6)
        found = objectives.fit_score(
            start,
            np.zeros(1),
            optimizer=optax.sgd(0.1),
            num_steps=steps,
            record_every=100,
        )
    losses = np.array(found.check().losses)
    return losses, np.log2(losses[-1] / losses[len(losses) // 2])


def iris() -> None:
    x = np.asarray(sklearn.datasets.load_iris(return_X_y=True)[0])
    x = x @ np.linalg.cholesky(np.linalg.inv(np.cov(x.T)))
    key = jax.random.key(0)
    start = x.mean(0) + jax.random.normal(key, (5, 4))
    models = {"the sample mean": x.mean(0)[None], "the start": start}
    for loss in "denoising", "implicit":
        models[f"the {loss} loss"] = (
            objectives.fit_score(start, x, 0.1, loss=loss, key=key, num_steps=5000)
            .check()
            .x
        )
    for name, means in models.items():
        score = objectives.implicit_score_loss(
            objectives.GaussianMixtureScore(means), x
        )
        print(f"Hyvärinen's loss on iris, from {name}: {score:.3f}")


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    steps = 200 if quick else 20_000
    figure, panels = plt.subplots(2, 4, figsize=(13, 6), layout="constrained")
    *top, bump, rate, spare = panels.flat
    spare.remove()
    for name, axes in zip(tqdm(REGIMES), top, strict=True):
        distances, loss = descend(name, steps)
        tqdm.write(
            f"{name:24} loss {loss:.1e}, distances {np.sort(distances[-1]).round(3)}"
        )
        axes.semilogy(np.linspace(0, steps, len(distances)), distances)
        axes.set(title=name, xlabel="step", ylabel="distance of each mean")
        axes.set_ylim(5e-4, 12)

    still = _starts.stationary(5)
    scales = np.linspace(0, 2.5, 101)
    losses = jax.vmap(
        lambda x: objectives.population_score_loss(x * still, jnp.zeros(1))
    )(scales)
    bump.plot(scales * still[0, 0], losses, "-o", markevery=[40])
    bump.set(
        title="stationary point", xlabel="s, for means at s, -s and 0", ylabel="loss"
    )
    losses, slope = decay(10 * steps)
    counts = 100 * np.arange(1, len(losses))
    rate.loglog(counts, losses[1:], label="loss")
    rate.loglog(counts, losses[-1] * counts[-1] / counts, "k--", label="1 / step")
    rate.set(title="tight start at 6, in 1-D", xlabel="step")
    rate.legend()
    print(f"Late slope of the loss: {slope:.2f}, and -1 in theory")
    if not quick:
        iris()
    save_figure("score_regimes", figure)


if __name__ == "__main__":
    main()
