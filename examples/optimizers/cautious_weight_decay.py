"""AdamW with ordinary and with cautious decay, over the strength of the decay.

Trains a character-level language model, and compares validation loss and weight norm.
"""

import functools
import pathlib
import sys
from collections.abc import Callable, Sequence

import _char_mlp
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import tqdm

from jaxopt_suite import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

OPTIMIZERS = {"AdamW": optax.adamw, "cautious AdamW": optimizers.adamw_cwd}


def experiment(
    corpus: _char_mlp.Corpus, decays: Sequence[float], seeds: int, steps: int
) -> dict[str, np.ndarray]:
    """Returns for each optimizer the mean loss and norm, shape (decays, 2)."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(factory: Callable, decay: float, seed: int) -> tuple[jax.Array, jax.Array]:
        optimizer = factory(
            _char_mlp.schedule(1e-2, steps), b2=0.95, weight_decay=decay
        )
        params = _char_mlp.train(optimizer, corpus, jax.random.key(seed), steps)
        return _char_mlp.validation_loss(params, corpus), optax.tree.norm(params)

    return {
        name: np.array(
            [
                np.mean([run(factory, decay, seed) for seed in range(seeds)], 0)
                for decay in tqdm(decays, desc=name)
            ]
        )
        for name, factory in OPTIMIZERS.items()
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a text file; default: Python's own reference")
    options = parser.parse_args()
    decays = (0.0, 0.03, 0.1, 0.3, 1.0)
    corpus = _char_mlp.load_corpus(options.data)
    results = experiment(corpus, decays, *((1, 40) if options.quick else (3, 1000)))

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    print(f"{'weight decay':34}" + "".join(f"{decay:8}" for decay in decays))
    for column, label in enumerate(("validation loss", "weight norm")):
        for name, table in results.items():
            row = "".join(f"{x:8.4g}" for x in table[:, column])
            print(f"{f'{label}, {name}':34}{row}")
            axes[column].plot(
                list(map(str, decays)), table[:, column], "o-", label=name
            )
        axes[column].set(xlabel="weight decay", ylabel=label)
    axes[0].legend()
    save_figure("cautious_weight_decay", figure)


if __name__ == "__main__":
    main()
