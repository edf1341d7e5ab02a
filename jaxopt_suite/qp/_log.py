"""The count of steps, the history and the progress bar, kept across all engines."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import History, Progress
from jaxopt_suite.qp._optimality import Point


class Log(NamedTuple):
    """What the loops carry."""

    steps: Array
    history: History | None


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Advances a `Log`. `watched` says whether anyone sees more than its count."""

    max_steps: int
    watched: bool
    bar: Progress | None

    def has_steps(self, log: Log) -> Array:
        """Whether another step is allowed."""
        return log.steps < self.max_steps

    def record(self, log: Log, point: Point, count: Array | int = 1) -> Log:
        """Notes that `count` more steps have led to a point."""
        steps, history = log.steps + count, log.history
        value = point.objective
        if history is not None:
            index = jnp.arange(self.max_steps)
            new = (index >= log.steps) & (index < steps)
            history = History(
                jnp.where(new, value, history.value),
                jnp.where(new, point.residuals.max(), history.residual),
            )
        if self.bar:
            self.bar.update(steps, value)
        return Log(steps, history)
