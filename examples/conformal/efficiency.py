"""How fast conformal intervals approach the ideal length, and how to split the data.

x is uniform on [0, 1] and y = 1 + 2x + (1 + x) U(-1, 1), so the ideal interval has the
length 2 (1 - alpha)(1 + x). Training is the paper's single pass of SGD.
"""

import functools
import pathlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from matplotlib.axes import Axes
from tqdm import tqdm

from jaxopt_suite import conformal

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

OPTIMIZER = optax.sgd(lambda step: 6 / (step + 10))
ALPHAS = 0.2, 0.05, 0.01
SHARES = 0.1, 0.3, 0.5, 0.7, 0.9


def standardized(x: Array) -> Array:
    return (x[:, None] - 0.5) * 12**0.5


def sample(key: Array, size: int) -> tuple[Array, Array]:
    x, u = jax.random.uniform(key, (2, size))
    return standardized(x), 1 + 2 * x + (1 + x) * (2 * u - 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def trials(n: int, m: int, alpha: float, keys: Array) -> tuple[Array, Array]:
    """Returns each trial's mean gap to the ideal length, and its exact coverage."""

    def trial(key: Array) -> tuple[Array, Array]:
        train, calibration, shuffle = jax.random.split(key, 3)
        start = jnp.zeros((2, 1)), jnp.full(2, 2.0)
        model = eqx.tree_at(
            lambda x: (x.weight, x.bias), eqx.nn.Linear(1, 2, key=key), start
        )
        model = conformal.fit_quantiles(
            model,
            *sample(train, n),
            jnp.array([alpha / 2, 1 - alpha / 2]),
            key=shuffle,
            optimizer=OPTIMIZER,
            num_steps=n,
            batch_size=1,
            average=False,
        )
        x = (jnp.arange(400) + 0.5) / 400
        regressor = conformal.calibrate(model, *sample(calibration, m), alpha=alpha)
        lower, upper = regressor.interval(standardized(x))
        inside = jnp.clip(upper, x, 2 + 3 * x) - jnp.clip(lower, x, 2 + 3 * x)
        gap = abs(upper - lower - 2 * (1 - alpha) * (1 + x))
        return gap.mean(), (inside / (2 + 2 * x)).mean()

    return jax.vmap(trial)(keys)


def gap(n: int, m: int, alpha: float, count: int = 100) -> float:
    keys = jax.random.split(jax.random.key(0), count)
    return float(trials(n, m, alpha, keys)[0].mean())


def slope(sizes: tuple[int, ...], gaps: list[float]) -> float:
    return np.polyfit(np.log(sizes), np.log(gaps), 1)[0]


def vary_training(by_n: Axes, by_share: Axes) -> None:
    sizes = 200, 1000, 5000, 20_000
    for alpha in tqdm(ALPHAS):
        gaps = [gap(n, 20_000, alpha) for n in sizes]
        by_n.loglog(sizes, gaps, "o-", label=f"alpha = {alpha}")
        grid = [gap(int(4000 * x), 4000 - int(4000 * x), alpha) for x in SHARES]
        n, m, _, informative = map(int, conformal.recommend_split(4000, alpha))
        by_share.semilogy(SHARES, grid, "o-", label=f"alpha = {alpha}")
        by_share.plot(n / 4000, advised := gap(n, m, alpha), "k*")
        tqdm.write(
            f"alpha {alpha}: slope in n {slope(sizes, gaps):.2f}. Of 4000 rows, train "
            f"on {n}{'' if informative else ' (the bound is no guide)'}: "
            f"gap {advised:.3f}, and at best {min(grid):.3f} on the grid"
        )
    by_n.set(xlabel="training rows n")
    by_share.set(xlabel="training share (star: recommended)")
    by_n.legend()
    by_share.legend()


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    count = 1 if quick else 3
    figure = plt.figure(figsize=(4 * count, 3.5), layout="constrained")
    by_m = figure.add_subplot(1, count, 1)
    sizes = (50, 500) if quick else (50, 150, 500, 1500)
    gaps = [gap(2000 if quick else 20_000, m, 0.1) for m in tqdm(sizes)]
    print(f"Slope in m: {slope(sizes, gaps):.2f}, and -0.5 in theory")
    by_m.loglog(sizes, gaps, "o-", label="alpha = 0.1")
    by_m.loglog(
        sizes, gaps[0] * (sizes[0] / np.array(sizes)) ** 0.5, "k:", label="theory"
    )
    by_m.set(xlabel="calibration rows m", ylabel="gap to the ideal length")
    by_m.set_xticks(sizes, map(str, sizes))
    by_m.set_xticks([], minor=True)
    by_m.legend()
    if not quick:
        vary_training(figure.add_subplot(132), figure.add_subplot(133))
    save_figure("efficiency", figure)


if __name__ == "__main__":
    main()
