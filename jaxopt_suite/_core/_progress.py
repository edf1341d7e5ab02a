"""A progress bar that compiled code can drive."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Calls to the host stall the device, so one loop makes about this many at most.
_UPDATES = 200


@jax.custom_batching.custom_vmap
def _over_batch(step: Array, value: Array) -> tuple[Array, Array]:
    """Under `vmap`, gives the furthest step and the mean value, not batched.

    So a batch shows one bar, and the test for an update stays a real branch.
    """
    return step, value


@_over_batch.def_vmap
def _(size: int, batched: list[bool], step: Array, value: Array) -> tuple[Any, Any]:
    del size, batched
    return _over_batch(jnp.max(step, initial=0), jnp.mean(value)), (False, False)


class Progress:
    """One loop's bar. Make it while tracing; it opens anew on each run.

    The callbacks are unordered, the only kind that passes `vmap` and `shard_map`.
    """

    def __init__(
        self, name: str, total: int, *, unit: str = "step", stride: int = 1
    ) -> None:
        """`stride` is how far the count moves between two calls of `update`."""
        self._options = {"desc": name, "total": total, "unit": unit}
        self._stride = stride
        self._period = max(total // _UPDATES, stride)
        self._bar = None
        self._lock = threading.Lock()

    def update(self, step: Array, value: Array) -> None:
        """Shows the count and the objective, now and then."""
        self._send(step, value, last=False)

    def close(self, step: Array, value: Array) -> None:
        """Ends the bar. The arguments must come out of the loop, to follow it."""
        self._send(step, value, last=True)

    def _send(self, step: Array, value: Array, *, last: bool) -> None:
        step, value = _over_batch(jnp.asarray(step), lax.stop_gradient(value))
        due = last | (step % self._period < self._stride)
        for axis in jax.sharding.get_abstract_mesh().manual_axes:
            due &= lax.axis_index(axis) == 0

        def show(step: Any, value: Any) -> None:
            self._show(int(step), float(value), last)

        lax.cond(due, lambda: jax.debug.callback(show, step, value), lambda: None)

    def _show(self, step: int, value: float, last: bool) -> None:
        from tqdm import tqdm

        with self._lock:
            if self._bar is None:
                self._bar = tqdm(**self._options)
            self._bar.set_postfix_str(f"value={value:.7g}", refresh=False)
            self._bar.update(max(step - self._bar.n, 0))
            if last:
                self._bar.total = self._bar.n  # a loop may end early
                self._bar.close()
                self._bar = None
