"""Digits on a 16 x 16 canvas, and a small transformer that denoises them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import trange

WIDTH = 64
ANY_DIGIT = 10  # the word after those for the ten classes
ALPHAS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype(np.float32)


def place(digit: Array, key: Array) -> tuple[Array, Array, Array]:
    """Returns a canvas with the digit at one of nine spots, its mask, and the spot."""
    spot = jax.random.randint(key, (), 0, 9)
    corner = 4 * (spot // 3), 4 * (spot % 3)
    paste = jax.lax.dynamic_update_slice
    canvas = paste(-jnp.ones((16, 16)), digit, corner)
    return canvas[..., None], paste(jnp.zeros((16, 16)), jnp.ones((8, 8)), corner), spot


class Denoiser(eqx.Module):
    """Works on 4 x 4 patches, and attends to a blank token and the subject's word.

    Its condition is a pair of that word and a spot, which stands for the prompt's rest.
    """

    weights: dict[str, Array]
    blocks: dict[str, Array]

    def __init__(self, rng: np.random.Generator) -> None:
        def draw(*shape: int, size: float = 1.0) -> Array:
            return jnp.asarray(
                rng.normal(0, size * shape[-2] ** -0.5, shape).astype("f4")
            )

        self.weights = {x: draw(16, WIDTH) for x in ("patch", "time")}
        self.weights |= {
            "spots": draw(9, 16, WIDTH, size=0.3),
            "words": draw(12, WIDTH, size=3),
            "out": draw(WIDTH, 16, size=0.1),
        }
        self.blocks = {
            x: draw(3, WIDTH, WIDTH) for x in ("q", "k", "v", "cq", "ck", "cv")
        }
        self.blocks |= {
            "up": draw(3, WIDTH, 128),
            "down": draw(3, 128, WIDTH, size=0.3),
        }

    def inspect(self, z: Array, t: Array, cond: tuple) -> tuple[Array, ...]:
        """Returns the noise, features, the word's attention, and the self-attention."""
        w, tokens = self.weights, jnp.stack([self.weights["words"][-1], cond[0]])

        def block(x: Array, b: dict[str, Array]) -> tuple[Array, tuple]:
            y = jax.nn.standardize(x)
            own = jax.nn.softmax(y @ b["q"] @ (y @ b["k"]).T / 8)
            x += own @ (y @ b["v"])
            cross = jax.nn.softmax(
                jax.nn.standardize(x) @ (b["cq"] @ (tokens @ b["ck"]).T) / 8
            )
            x += cross @ (tokens @ b["cv"])
            x += jax.nn.relu(jax.nn.standardize(x) @ b["up"]) @ b["down"]
            return x, (x, cross[:, 1], own)

        patches = z.reshape(4, 4, 4, 4).swapaxes(1, 2).reshape(16, 16)
        time = jnp.cos(t / 1000 * jnp.arange(16) * 2) @ w["time"]
        x = patches @ w["patch"] + w["spots"][cond[1]] + time
        x, (states, cross, own) = jax.lax.scan(block, x, self.blocks)
        v = (x @ w["out"]).reshape(4, 4, 4, 4).swapaxes(1, 2).reshape(z.shape)
        share = jnp.asarray(ALPHAS)[t]
        eps = jnp.sqrt(share) * v + jnp.sqrt(1 - share) * z
        return (
            eps,
            states[1].reshape(4, 4, -1),
            cross.mean(0).reshape(4, 4),
            own.mean(0),
        )

    def __call__(self, z: Array, t: Array, cond: tuple) -> tuple[Array, Array]:
        eps, features, _, _ = self.inspect(z, t, cond)
        return eps, features

    def attending(self, z: Array, t: Array, cond: tuple) -> tuple[Array, Array]:
        eps, _, attention, _ = self.inspect(z, t, cond)
        return eps, attention


def trainer(loss_fn: Callable[..., Array], steps: int, name: str) -> Callable[..., Any]:
    """Returns `fit(model, *args)` for one example's `loss_fn(model, key, *args)`."""
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

    @eqx.filter_jit
    def step(model: Any, state: Any, i: Any, args: tuple) -> tuple[Any, Any]:
        def mean_loss(model: Any) -> Array:
            keys = jax.random.split(jax.random.key(i), 32)
            return jax.vmap(lambda key: loss_fn(model, key, *args))(keys).mean()

        updates, state = optimizer.update(eqx.filter_grad(mean_loss)(model), state)
        return eqx.apply_updates(model, updates), state

    def fit(model: Any, *args: Any) -> Any:
        state = optimizer.init(eqx.filter(model, eqx.is_array))
        for i in trange(steps, desc=name):
            model, state = step(model, state, np.asarray(i), args)
        return model

    return fit


def pretrain(digits: Array, labels: Array, steps: int) -> Denoiser:
    def loss(model: Denoiser, key: Array) -> Array:
        a, b, c, d, e = jax.random.split(key, 5)
        i, t = (
            jax.random.randint(a, (), 0, len(digits)),
            jax.random.randint(b, (), 0, 700),
        )
        word = jnp.where(jax.random.bernoulli(c, 0.1), ANY_DIGIT, labels[i])
        (image, _, spot), noise = place(digits[i], d), jax.random.normal(e, (16, 16, 1))
        share = jnp.asarray(ALPHAS)[t]
        z = jnp.sqrt(share) * image + jnp.sqrt(1 - share) * noise
        eps = model(z, t, (model.weights["words"][word], spot))[0]
        return jnp.mean((eps - noise) ** 2) / share

    return trainer(loss, steps, "denoiser")(Denoiser(np.random.default_rng(0)))
