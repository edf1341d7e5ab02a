"""A training step for two encoders, around any of the contrastive losses."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit, value_and_grad
from jaxopt_suite._numerics import all_finite, apply_gradients
from jaxopt_suite.objectives._neuclip._method import (
    clip_loss,
    neuclip_init,
    neuclip_loss,
    sogclr_loss,
)

# The settings of each estimator, and their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "neuclip": {
        "num_prototypes": 4096,
        "inner_steps": 10,
        "restart_every": 500,
        "prototype_learning_rate": 0.03,
        "max_weight": 10.0,
    },
    "moving_average": {"num_pairs": None, "gamma": 0.8},
    "in_batch": {},
}


class ContrastiveState(NamedTuple):
    """What `ContrastiveTrainer` carries from step to step.

    Attributes:
        encoders: The two models.
        temperature: The current one.
        estimator: A `NeuCLIPState`, the moving averages, or None.
        optimizer_state: Of the encoders' optimizer.
        temperature_state: Of the temperature's, or None.
    """

    encoders: tuple[Any, Any]
    temperature: Array
    estimator: Any
    optimizer_state: optax.OptState
    temperature_state: optax.OptState | None


def _embed(
    encoders: tuple[Any, Any], inputs: tuple[Any, Any], key: Array | None
) -> list[Array]:
    def side(index: int) -> Array:
        encoder, batch = encoders[index], inputs[index]
        if key is None:
            return jax.vmap(encoder)(batch)
        keys = jax.random.split(
            jax.random.fold_in(key, index), len(jax.tree.leaves(batch)[0])
        )
        return jax.vmap(lambda x, key: encoder(x, key=key))(batch, keys)

    return [side(0), side(1)]


class ContrastiveTrainer(eqx.Module):
    """Trains two encoders on paired data with small batches.

    A step embeds the batch once, updates the estimator of the normalizers, and then
    steps the encoders ("NeuCLIP: Efficient Large-Scale CLIP Training with Neural
    Normalizer Optimization"). A setting of another method is refused.

    Args:
        optimizer: Any optax optimizer, for the encoders.
        method: "neuclip"; or a baseline, "moving_average" or "in_batch".
        temperature: The temperature, or its start.
        temperature_optimizer: To learn the temperature's logarithm. None keeps it
            fixed.
        min_temperature: The least that it may become.
        rho: With a learned temperature, `2 * temperature * rho` joins the loss. It is
            the divergence from uniform that the weights of the negatives settle at, so
            keep it below the logarithm of the batch size. "in_batch" needs none.
        num_prototypes: For "neuclip"; 4096 by default.
        inner_steps: See `neuclip_loss`.
        restart_every: The same.
        prototype_learning_rate: Its `learning_rate`.
        max_weight: The same.
        num_pairs: For "moving_average", which needs it: the size of the data set.
        gamma: See `sogclr_loss`.
        axis_name: A mapped axis whose devices each hold a part of the batch. Negatives
            are gathered over it, and the state stays equal on all.

    Examples:
        >>> import equinox as eqx, jax, optax
        >>> from jaxopt_suite import objectives
        >>> key = jax.random.key(0)
        >>> x, y = jax.random.normal(key, (2, 8, 5))
        >>> encoder = eqx.nn.Linear(5, 3, key=key)
        >>> trainer = objectives.ContrastiveTrainer(optax.adam(1e-2), num_prototypes=16)
        >>> state, loss = trainer.step(trainer.init((encoder, encoder), x, y), x, y)
        >>> int(state.estimator.count)
        1
    """

    _optimizer: optax.GradientTransformation = eqx.field(static=True)
    _temperature_optimizer: optax.GradientTransformation | None = eqx.field(static=True)
    _method: str = eqx.field(static=True)
    _axis_name: Hashable = eqx.field(static=True)
    _counts: tuple[tuple[str, int], ...] = eqx.field(static=True)
    _numbers: dict[str, Array]

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        *,
        method: str = "neuclip",
        temperature: ArrayLike = 0.07,
        temperature_optimizer: optax.GradientTransformation | None = None,
        min_temperature: ArrayLike = 0.01,
        rho: ArrayLike | None = None,
        num_prototypes: int | None = None,
        inner_steps: int | None = None,
        restart_every: int | None = None,
        prototype_learning_rate: ArrayLike | None = None,
        max_weight: ArrayLike | None = None,
        num_pairs: int | None = None,
        gamma: ArrayLike | None = None,
        axis_name: Hashable = None,
    ) -> None:
        checks.choice("method", method, tuple(_SETTINGS))
        checks.optimizer("optimizer", optimizer)
        settings = dict(_SETTINGS[method])
        if temperature_optimizer is not None:
            checks.optimizer("temperature_optimizer", temperature_optimizer)
            settings |= {} if method == "in_batch" else {"rho": None}
        counts = {
            "num_prototypes": num_prototypes,
            "inner_steps": inner_steps,
            "restart_every": restart_every,
            "num_pairs": num_pairs,
        }
        numbers = {
            "rho": rho,
            "prototype_learning_rate": prototype_learning_rate,
            "max_weight": max_weight,
            "gamma": gamma,
        }
        for name, value in (counts | numbers).items():
            if value is None:
                continue
            if name not in settings:
                fixed = (
                    " with a fixed temperature" if temperature_optimizer is None else ""
                )
                raise ValueError(
                    f'{name} has no use in "{method}"{fixed}, got {value}.'
                )
            settings[name] = value
        checks.in_range("gamma", gamma, 0, 1, "(]")
        checks.in_range("max_weight", max_weight, 1)
        self._counts = tuple(
            (k, checks.count(k, x, int(k != "inner_steps")))
            for k, x in settings.items()
            if k in counts
        )
        self._numbers = {
            k: jnp.asarray(checks.scalar(k, x))
            for k, x in settings.items()
            if k in numbers
        }
        temperatures = {"temperature": temperature, "min_temperature": min_temperature}
        for name, value in temperatures.items():
            self._numbers[name] = jnp.asarray(checks.scalar(name, value, ends="()"))
        self._optimizer, self._temperature_optimizer = optimizer, temperature_optimizer
        self._method, self._axis_name = method, axis_name

    def init(self, encoders: tuple[Any, Any], x: Any, y: Any) -> ContrastiveState:
        """Returns the first state.

        Args:
            encoders: Two Equinox models, each from one input to an embedding `(d,)`.
            x: A batch for the first, from which only the shapes are read.
            y: A batch for the second.
        """
        pair = isinstance(encoders, tuple | list) and len(encoders) == 2
        if not (pair and all(map(callable, encoders))):
            raise TypeError(f"encoders must be a pair of models, got {encoders!r:.40}.")
        params, rest = eqx.partition((encoders[0], encoders[1]), eqx.is_inexact_array)
        encoders = eqx.combine(jax.tree.map(jnp.array, params), rest)
        a, b = eqx.filter_eval_shape(
            _embed, eqx.nn.inference_mode(encoders), (x, y), None
        )
        if a.ndim != 2 or a.shape != b.shape:
            raise ValueError(
                f"encoders must both give (batch, d), got {a.shape} and {b.shape}."
            )
        dtype, counts, estimator = checks.float_dtype(a, b), dict(self._counts), None
        if self._method == "neuclip":
            estimator = neuclip_init(a.shape[1], counts["num_prototypes"], dtype=dtype)
        if self._method == "moving_average":
            estimator = jnp.full((2, counts["num_pairs"]), -jnp.inf, dtype)
        temperature = jnp.array(self._numbers["temperature"], dtype)
        tuner = self._temperature_optimizer
        tuner_state = tuner.init(jnp.log(temperature)) if tuner else None
        return ContrastiveState(
            encoders, temperature, estimator, self._optimizer.init(params), tuner_state
        )

    def _loss(self, estimator: Any, indices: Any, *batch: Any) -> tuple[Array, Any]:
        settings: dict[str, Any] = self._numbers | dict(self._counts)
        axis = self._axis_name
        if self._method == "in_batch":
            return clip_loss(*batch, axis_name=axis), None
        if self._method == "moving_average":
            gamma = settings["gamma"]
            return sogclr_loss(estimator, indices, *batch, gamma=gamma, axis_name=axis)
        return neuclip_loss(
            estimator,
            *batch,
            inner_steps=settings["inner_steps"],
            restart_every=settings["restart_every"],
            learning_rate=settings["prototype_learning_rate"],
            max_weight=settings["max_weight"],
            axis_name=axis,
        )

    @filter_jit
    def step(
        self,
        state: ContrastiveState,
        x: Any,
        y: Any,
        indices: ArrayLike | None = None,
        *,
        key: Array | None = None,
    ) -> tuple[ContrastiveState, Array]:
        """Returns the next state, and the batch's loss.

        If the loss or a gradient is not finite, the loss is NaN and the state is kept.

        Args:
            state: From `init`, or the last step.
            x: A batch for the first encoder: an array, or a pytree of them.
            y: Their partners, for the second.
            indices: The pairs' places in the data set. Only "moving_average" needs
                them.
            key: If given, each call of an encoder gets a `key`, as dropout needs.
        """
        axis, tuner = self._axis_name, self._temperature_optimizer
        if key is not None:
            key = checks.key(key)
            key = key if axis is None else jax.random.fold_in(key, lax.axis_index(axis))
        params, rest = eqx.partition(state.encoders, eqx.is_inexact_array)

        def objective(moving: tuple[Any, Array]) -> tuple[Array, Any]:
            params, temperature = moving
            a, b = _embed(eqx.combine(params, rest), (x, y), key)
            loss, estimator = self._loss(state.estimator, indices, a, b, temperature)
            rho = jnp.asarray(self._numbers.get("rho", 0), loss.dtype)
            return loss + 2 * temperature * rho, estimator

        (loss, estimator), grads = value_and_grad(objective, has_aux=True)(
            (params, state.temperature)
        )
        if axis is not None:
            loss, grads = lax.pmean((loss, grads), axis)
        encoder_grads, temperature_grad = grads
        moved, optimizer_state = apply_gradients(
            self._optimizer, params, state.optimizer_state, encoder_grads
        )
        temperature, tuner_state = state.temperature, None
        if tuner and state.temperature_state is not None:
            slope, log = temperature * temperature_grad, jnp.log(temperature)
            change, tuner_state = tuner.update(slope, state.temperature_state, log)
            least = self._numbers["min_temperature"].astype(log.dtype)
            temperature = jnp.maximum(temperature * jnp.exp(jnp.asarray(change)), least)
        finite = all_finite(loss, grads)
        new = ContrastiveState(
            moved, temperature, estimator, optimizer_state, tuner_state
        )
        state = optax.tree.where(finite, new, state._replace(encoders=params))
        state = state._replace(encoders=eqx.combine(state.encoders, rest))
        return state, jnp.where(finite, loss, jnp.nan)
