"""The count of steps, the history and the progress bar, kept across all methods."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import History, Progress
from jaxopt_suite.qp._optimality import Point


class Log(eqx.Module):
    """What the loops carry beside their iterates."""

    steps: Array
    history: History | None
    max_steps: int = eqx.field(static=True)
    bar: Progress | None = eqx.field(static=True)

    @property
    def watched(self) -> bool:
        """Whether anyone sees more than the count."""
        return self.history is not None or self.bar is not None

    @property
    def has_steps(self) -> Array:
        """Whether another step is allowed."""
        return self.steps < self.max_steps

    def record(self, point: Point | None, count: Array | int = 1) -> "Log":
        """Notes that `count` more steps have led to a point, which may be unwatched."""
        steps, history = self.steps + count, self.history
        if point and history:
            index = jnp.arange(self.max_steps)
            new = (index >= self.steps) & (index < steps)
            history = History(
                jnp.where(new, point.objective, history.value),
                jnp.where(new, point.residuals.max(), history.residual),
            )
        if point and self.bar:
            self.bar.update(steps, point.objective)
        return dataclasses.replace(self, steps=steps, history=history)
