"""Trains a small encoder to set a synthesiser so that it matches a sound."""

import dataclasses
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import scipy.io.wavfile
from jax import Array
from tqdm import trange

from jaxopt_suite import objectives, optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import save_figure

# Each of the last three adds a part to the one before.
METHODS = "multi-scale STFT", "random path", "P-Adam", "P-SAGA", "importance"


@dataclasses.dataclass(frozen=True)
class Task:
    """`synth_fn(theta, key)` makes one sound from settings between 0 and 1."""

    jtfs: objectives.JTFS
    synth_fn: Callable[[Array, Array], Array]
    log: bool = False

    def render(self, logits: Array, key: Array) -> Array:
        return jax.vmap(self.synth_fn)(
            jax.nn.sigmoid(logits), jax.random.split(key, len(logits))
        )

    def loss(
        self, logits: Array, sounds: Array, key: Array, path: Array | None
    ) -> Array:
        made = self.render(logits, key)
        if path is None:
            return objectives.multiscale_stft_loss(made, sounds)
        return objectives.scrapl_loss(self.jtfs, made, sounds, path, log=self.log)

    def features(self, sounds: Array) -> Array:
        """Each path's level in four bands, which every loss's encoder gets as input."""
        found = jax.lax.map(self.jtfs, sounds, batch_size=None)[..., self.jtfs.frames]
        bands = jnp.array_split(found.mean(-1)[..., :16], 4, -1)
        levels = jnp.log(jnp.hstack([abs(band).mean(-1) for band in bands]) + 1e-7)
        return (levels - levels.mean(0)) / (levels.std(0) + 0.1)


@eqx.filter_jit
def _slope(task: Task, logits: Array, *rest: Any) -> Array:
    return jax.grad(task.loss)(logits, *rest)


def _importance(task: Task, encoder: Any, features: Array, sounds: Array) -> np.ndarray:
    key = jax.random.key(0)

    def loss_fn(logits: Array, row: Array, path: Array) -> Array:
        return task.loss(logits[None], sounds[row][None], key, path)

    indexed = eqx.nn.Sequential([eqx.nn.Lambda(lambda row: features[row]), encoder])
    rows = jnp.arange(min(4, len(sounds)))
    found = objectives.theta_importance(
        indexed, loss_fn, rows, task.jtfs.num_paths, key=key, progress=True
    )
    return np.array(found, float)


def train(
    task: Task,
    method: str,
    features: Array,
    sounds: Array,
    size: int,
    *,
    steps: int,
    rate: float,
    seed: int = 0,
) -> Any:
    """Returns an encoder from features to the logits of `size` settings."""
    rng = np.random.default_rng(seed)
    key = jax.random.key(seed)
    count = task.jtfs.num_paths
    encoder = eqx.nn.MLP(features.shape[1], size, 16, 1, key=key)
    schedule = optax.linear_schedule(rate, 0, steps)
    optimizer = optax.adam(schedule, eps=1e-16)
    if method == "P-Adam":
        scale = optimizers.scale_by_p_adam(count, grad_scale=1e8)
        optimizer = optax.chain(scale, optax.sgd(schedule))
    elif method in METHODS[3:]:
        optimizer = optimizers.scrapl(schedule, count, grad_scale=1e8)
    chances = np.ones(count)
    if method == "importance":
        chances = _importance(task, encoder, features, sounds)
    params, rest = eqx.partition(encoder, eqx.is_array)

    @jax.jit
    def encode(params: Any, rows: Array) -> Array:
        return jax.vmap(eqx.combine(params, rest))(features[rows])

    @functools.partial(jax.jit, donate_argnums=1)
    def step(params: Any, state: Any, rows: Array, slope: Array, path: Array) -> Any:
        grads = jax.vjp(lambda params: encode(params, rows), params)[1](slope)[0]
        updates, state = optimizer.update(grads, state, params, path=path)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for k in trange(steps, desc=method, leave=False, mininterval=1):
        rows = rng.integers(len(sounds), size=2)
        path = np.array(rng.choice(count, p=chances / chances.sum()))
        drawn = None if method == METHODS[0] else path
        # The loss is compiled apart from the optimizer, so that all methods share it.
        slope = _slope(
            task, encode(params, rows), sounds[rows], jax.random.fold_in(key, k), drawn
        )
        params, state = step(params, state, rows, slope, path)
    return eqx.combine(params, rest)


def show(sounds: dict[str, Any], name: str, sample_rate: int) -> None:
    """Saves the sounds' spectrograms as one figure, and each sound as a WAV file."""
    size = 1 + 2.6 * len(sounds), 3
    figure, panels = plt.subplots(
        1, len(sounds), figsize=size, sharey=True, layout="constrained"
    )
    pathlib.Path("outputs").mkdir(exist_ok=True)
    for axes, (title, sound) in zip(panels, sounds.items(), strict=True):
        sound = np.array(sound / abs(sound).max(), np.float32)
        floor = np.random.default_rng(0).normal(0, 1e-6, len(sound))  # no log of zero
        axes.specgram(sound + floor, 128, sample_rate, noverlap=112, vmin=-95, vmax=-30)
        axes.set(title=title, xlabel="seconds")
        scipy.io.wavfile.write(
            f"outputs/{name}_{title.replace(' ', '_')}.wav", sample_rate, sound
        )
    panels[0].set(ylabel="Hz")
    figure.colorbar(panels[0].images[0], ax=panels, label="dB")
    save_figure(f"{name}_matching", figure)
