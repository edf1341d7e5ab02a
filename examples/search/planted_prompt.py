"""SPRIG on a noisy score with a known optimum, beside random search.

There are 300 components in 9 categories. Each further one of a category counts half as
much, and each costs 0.003. The figure is the share of the best possible gain.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxopt_suite import search

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

SIZE, CATEGORIES, LENGTH, COST, NOISE = 300, 9, 12, 0.003, 0.02


def gain(genome: Array, effects: Array) -> Array:
    index = jnp.arange(len(genome))
    earlier = index[:, None] > index
    new = (genome >= 0) & ~((genome[:, None] == genome) & earlier).any(1)
    own, category = effects[genome], genome % CATEGORIES
    stronger = (own > own[:, None]) | (own == own[:, None]) & earlier
    rank = ((category[:, None] == category) & stronger & new).sum(1)
    return (new * own * 0.5**rank).sum() - COST * (genome >= 0).sum()


def noisy_gain(genome: Array, key: Array, effects: Array) -> Array:
    return gain(genome, effects) + NOISE * jax.random.normal(key)


def best_gain(effects: np.ndarray) -> float:
    ranked = [np.sort(effects[c::CATEGORIES])[::-1] for c in range(CATEGORIES)]
    terms = np.concatenate([x * 0.5 ** np.arange(len(x)) for x in ranked]) - COST
    return np.sort(terms)[-LENGTH:].clip(0).sum()


def shares(name: str, seeds: int, budget: int = 700) -> np.ndarray:
    """Each search ends by scoring its finalists again, within the same budget."""
    sprig = search.Sprig(
        SIZE,
        max_evaluations=budget,
        max_length=LENGTH,
        noisy=True,
        method="genetic" if name == "genetic" else "beam",
        num_random=budget if name == "random" else None,
    )
    found = []
    for seed in tqdm(range(seeds), desc=name):
        effects = np.random.default_rng(seed).normal(0, 0.01, SIZE)
        best = search.maximize(
            noisy_gain,
            sprig,
            num_steps=budget // sprig.batch_size,
            key=jax.random.key(seed),
            args=(effects,),
            stochastic=True,
        )
        found.append(jax.jit(gain)(best.x, effects) / best_gain(effects))
    return np.array(found)


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    names = ["genetic"] if quick else ["genetic", "beam", "random"]
    results = {name: shares(name, 1 if quick else 10) for name in names}
    figure, axes = plt.subplots(figsize=(4.5, 3.4), layout="constrained")
    for name, found in results.items():
        print(f"{name:8}{found.mean():6.2f} (sd {found.std():.2f})")
        axes.plot([name] * len(found), found, "o", alpha=0.6)
    axes.set(ylabel="share of the best gain, by seed", xlabel="search", ylim=(0, 1))
    axes.margins(x=0.3)
    save_figure("planted_prompt", figure)


if __name__ == "__main__":
    main()
