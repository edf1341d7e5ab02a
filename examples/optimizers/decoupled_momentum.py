"""DeMo on two simulated workers against dense Adam and Signum, with its ablations.

Trains a character-level language model. Each method is run at each learning rate.
"""

import functools
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import _char_mlp
import jax
import matplotlib.pyplot as plt
import optax
from tqdm import tqdm

from jaxopt_suite import distributed, optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

RATES = (1e-3, 3e-3, 1e-2, 3e-2)
demo = functools.partial(optimizers.demo, top_k=32, axis_name="workers")


def dense(*steps: optax.GradientTransformation) -> optax.GradientTransformation:
    mean = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "workers"))
    return optax.chain(mean, *steps)


OPTIMIZERS: dict[str, Callable[[optax.Schedule], optax.GradientTransformation]] = {
    "dense Adam": lambda rate: dense(optax.adam(rate, b2=0.95)),
    "dense Signum": lambda rate: dense(optax.trace(0.9), optax.sign_sgd(rate)),
    "alpha 0.2": functools.partial(demo, alpha=0.2),
    "alpha 1": demo,
    "alpha 0": functools.partial(demo, alpha=0.0),
    "alpha 1, no DCT": functools.partial(demo, basis="identity"),
    "alpha 1, random basis": lambda rate: demo(
        rate, basis="random", key=jax.random.key(1)
    ),
}


def experiment(
    corpus: _char_mlp.Corpus, names: Sequence[str], rates: Sequence[float], steps: int
) -> dict[str, dict[float, float]]:
    """Returns the validation loss of each optimizer at each rate."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(name: str, rate: float) -> jax.Array:
        trainer = distributed.demo_data_parallel(
            lambda params, starts: _char_mlp.loss(params, corpus.train, starts),
            OPTIMIZERS[name](_char_mlp.schedule(rate, steps)),
            num_workers=2,
            method="vmap",
        )

        def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
            starts = _char_mlp.batch_starts(corpus, key)
            return trainer.step(carry[0], carry[1], starts)[:2], None

        keys = jax.random.split(jax.random.key(0), steps + 1)
        carry = trainer.init(_char_mlp.init(keys[0], corpus.vocabulary))
        params = jax.lax.scan(step, carry, keys[1:])[0][0]
        return _char_mlp.validation_loss(params, corpus)

    return {
        name: {rate: float(run(name, rate)) for rate in rates} for name in tqdm(names)
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a text file; default: Python's own reference")
    options = parser.parse_args()
    corpus, names = _char_mlp.load_corpus(options.data), list(OPTIMIZERS)
    plan = (
        (["dense Adam", "alpha 0.2"], RATES, 20)
        if options.quick
        else (names, RATES, 1000)
    )
    results = experiment(corpus, *plan)

    params = jax.eval_shape(
        lambda: _char_mlp.init(jax.random.key(0), corpus.vocabulary)
    )
    whole = sum(leaf.size * leaf.dtype.itemsize for leaf in params.values())
    compressed = optimizers.demo_payload_bytes(params, top_k=32)
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    header = "".join(f"{rate:8g}" for rate in plan[1])
    print(f"{'validation loss, at rate':24}{header}{'bytes sent a step':>20}")
    for name, losses in results.items():
        sent = whole if name.startswith("dense") else compressed
        row = "".join(f"{loss:8.3f}" for loss in losses.values())
        print(f"{name:24}{row}{sent:20,}")
        style, label = ("s--", name) if sent == whole else ("o-", f"DeMo, {name}")
        axes.semilogx(list(losses), list(losses.values()), style, label=label)
    axes.set(xlabel="learning rate", ylabel="validation loss")
    axes.set_xticks(RATES, list(map(str, RATES)))
    figure.legend(loc="outside right upper")
    save_figure("decoupled_momentum", figure)


if __name__ == "__main__":
    main()
