"""P-Adam and P-SAGA: for a finite sum of which each step sees one term.

These are SCRAPL's optimizers. `objectives._scrapl._method` has the paper and its loss,
and `scale_by_p_adam` and `scale_by_p_saga` each give their rule.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import (
    Mask,
    decayed_weights,
    scale_by_rate,
    state_dtype,
    zeros,
)
from jaxopt_suite.optimizers._sharding import Slot, allocate, partitioned, restructured
from jaxopt_suite.optimizers._wrappers import refuse_accumulation


class ScaleByPAdamState(NamedTuple):
    """The step count, the step at which each path was last drawn, and their moments."""

    count: Array
    last: Array
    mu: optax.Updates
    nu: optax.Updates


class ScaleByPSagaState(NamedTuple):
    """The step count, which paths were drawn, their last updates, and their sum."""

    count: Array
    seen: Array
    table: optax.Updates
    total: optax.Updates


def _tables(params: optax.Params, rows: int) -> Any:
    """Returns zeros with a row for each path, each sharded as its parameter is."""

    def slot(x: Array) -> Slot:
        sources = (), *((axis,) for axis in range(x.ndim))
        return Slot((rows, *x.shape), state_dtype(x), sources)

    return allocate(params, list(map(slot, jax.tree.leaves(params))))


def _checked(path: Any, num_paths: int) -> tuple[Array, Array]:
    """Returns the path, and whether it exists. If not, a write to it is dropped."""
    advice = "Average the micro-batches' gradients of one path, and update once."
    refuse_accumulation("SCRAPL", "path", advice)
    if path is None:
        raise TypeError("update needs path=, the index of this step's term, got None.")
    checks.in_range("path", path, 0, num_paths)
    path = jnp.asarray(checks.integer_array("path", path), jnp.int32)
    checks.shape("path", path)
    valid = (path >= 0) & (path < num_paths)
    return jnp.where(valid, path, num_paths), valid


def _written(tables: Any, path: Array, rows: Any) -> Any:
    return jax.tree.map(
        lambda x, row: jnp.asarray(x).at[path].set(row, mode="drop"),
        tables,
        restructured(rows, tables),
    )


def _read(tables: Any, path: Array) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[path], tables)


def scale_by_p_adam(
    num_paths: int,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    grad_scale: ArrayLike = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Adam's scaling with separate moments for each term, or path, of a finite sum.

    At step k, for a path last drawn at step t, and with P paths::

        mu[path] <- a * mu[path] + (1 - a) * g,      a = b1 ** ((k - t) / P)
        nu[path] <- b * nu[path] + (1 - b) * g^2,    b = b2 ** ((k - t) / P)

    and the bias corrections are `1 - b1 ** (k / P)` and `1 - b2 ** (k / P)` ("SCRAPL:
    Scattering Transform with Random Paths for Machine Learning"). Call
    `update(grads, state, path=path)`. A traced path out of range gives NaN updates. The
    state is 2 P copies of the parameters: donate it, or each step copies it.

    Args:
        num_paths: P. It is static in `inject_hyperparams`.
        b1: The first moment's decay over P steps.
        b2: The second's.
        eps: Is added to the root of the second moment.
        grad_scale: Multiplies the gradient first, to lift a tiny one above eps.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> scale, g = optimizers.scale_by_p_adam(5), jnp.array([0.01, -30.0])
        >>> scale.update(g, scale.init(g), path=2)[0].round(3).tolist()
        [1.0, -1.0]
    """
    num_paths = checks.count("num_paths", num_paths, 1)
    decays = checks.scalar("b1", b1, 0, 1), checks.scalar("b2", b2, 0, 1)
    floor = checks.scalar("eps", eps, ends="()")
    scale = checks.scalar("grad_scale", grad_scale, ends="()")

    def init(params: optax.Params) -> ScaleByPAdamState:
        moments = _tables(params, num_paths), _tables(params, num_paths)
        return ScaleByPAdamState(
            jnp.zeros((), jnp.int32), jnp.zeros(num_paths, jnp.int32), *moments
        )

    def advance(updates: Any, state: Any, path: Array, valid: Array, own: Any) -> Any:
        decays, floor, scale = own
        count = jnp.asarray(optax.safe_increment(state.count))

        def new_weight(power: int, steps: Array, like: Array) -> Array:
            rounds = steps.astype(like.dtype) / num_paths
            return -jnp.expm1(rounds * jnp.log(decays[power - 1].astype(like.dtype)))

        def moment(power: int, tables: Any) -> Any:
            def blend(old: Array, g: Array) -> Array:
                new = (g.astype(old.dtype) * scale.astype(old.dtype)) ** power
                elapsed = count - _read(state.last, path)
                return old + new_weight(power, elapsed, old) * (new - old)

            return jax.tree.map(
                blend, restructured(_read(tables, path), updates), updates
            )

        def ratio(g: Array, mu: Array, nu: Array) -> Array:
            root = jnp.sqrt(nu / new_weight(2, count, nu)) + floor.astype(nu.dtype)
            step = mu / new_weight(1, count, mu) / root
            return jnp.where(valid, step, jnp.nan).astype(g.dtype)

        mu, nu = moment(1, state.mu), moment(2, state.nu)
        tables = _written((state.last, state.mu, state.nu), path, (count, mu, nu))
        return jax.tree.map(ratio, updates, mu, nu), ScaleByPAdamState(count, *tables)

    def update(
        updates: Any, state: Any, params: Any = None, *, path: Any = None, **_: Any
    ) -> tuple[Any, ScaleByPAdamState]:
        arguments = *_checked(path, num_paths), (decays, floor, scale)
        return partitioned(advance, (updates, state), updates, state, *arguments)

    return optax.GradientTransformationExtraArgs(init, update)


def scale_by_p_saga(num_paths: int) -> optax.GradientTransformationExtraArgs:
    """Reduces the variance that comes from drawing one term, or path, of a finite sum.

    It returns `u - table[path] + mean(table over the paths seen before)`, and then
    stores u in `table[path]` ("SCRAPL: Scattering Transform with Random Paths for
    Machine Learning"). Before `optax.sgd` this is SAGA with no first pass. Call
    `update(updates, state, path=path)`. The state is `num_paths + 1` copies of the
    parameters: donate it.

    Args:
        num_paths: The number of terms. It is static in `inject_hyperparams`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> saga = optimizers.scale_by_p_saga(2)
        >>> state = saga.init(jnp.zeros(()))
        >>> for path, u in (0, 1.0), (1, 5.0), (0, 1.0):
        ...     update, state = saga.update(jnp.array(u), state, path=path)
        >>> float(update)
        3.0
    """
    num_paths = checks.count("num_paths", num_paths, 1)

    def init(params: optax.Params) -> ScaleByPSagaState:
        count, seen = jnp.zeros((), jnp.int32), jnp.zeros(num_paths, bool)
        total = jax.tree.map(zeros, params)
        return ScaleByPSagaState(count, seen, _tables(params, num_paths), total)

    def advance(updates: Any, state: Any, path: Array, valid: Array) -> Any:
        count = jnp.asarray(optax.safe_increment(state.count))
        new = optax.tree.cast_like(updates, state.total)
        change = optax.tree.sub(new, restructured(_read(state.table, path), new))

        def corrected(u: Array, change: Array, total: Array) -> Array:
            mean = total / jnp.maximum(state.seen.sum(), 1).astype(total.dtype)
            return jnp.where(valid, change + mean, jnp.nan).astype(u.dtype)

        seen, table = _written((state.seen, state.table), path, (True, new))
        # Summing afresh, once in a round, clears the rounding that a large update left.
        total = lax.cond(
            count % num_paths == 0,
            lambda: restructured(jax.tree.map(lambda x: x.sum(0), table), new),
            lambda: jax.tree.map(
                lambda x, d: x + jnp.where(valid, d, 0), state.total, change
            ),
        )
        found = jax.tree.map(corrected, updates, change, state.total)
        return found, ScaleByPSagaState(count, seen, table, total)

    def update(
        updates: Any, state: Any, params: Any = None, *, path: Any = None, **_: Any
    ) -> tuple[Any, ScaleByPSagaState]:
        arguments = _checked(path, num_paths)
        return partitioned(advance, (updates, state), updates, state, *arguments)

    return optax.GradientTransformationExtraArgs(init, update)


def scrapl(
    learning_rate: optax.ScalarOrSchedule,
    num_paths: int,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    grad_scale: ArrayLike = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """SCRAPL's optimizer: `scale_by_p_adam`, `scale_by_p_saga`, weight decay and SGD.

    It suits any finite sum of which each step draws one term ("SCRAPL: Scattering
    Transform with Random Paths for Machine Learning"). Call
    `update(grads, state, params, path=path)`. The path describes one batch, so this
    refuses to run in `optax.MultiSteps`.

    Args:
        learning_rate: A number or a schedule.
        num_paths: The number of terms. It is static in `inject_hyperparams`.
        b1: See `scale_by_p_adam`.
        b2: The same.
        eps: The same.
        grad_scale: The same. The authors use 1e8 for scattering losses without `log`.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as in `optax.adamw`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer, x = optimizers.scrapl(0.5, num_paths=3), jnp.array([2.0])
        >>> optimizer.update(x, optimizer.init(x), x, path=1)[0].round(3).tolist()
        [-0.5]
    """
    return optax.chain(
        scale_by_p_adam(num_paths, b1, b2, eps, grad_scale=grad_scale),
        scale_by_p_saga(num_paths),
        decayed_weights(weight_decay, mask),
        scale_by_rate(learning_rate),
    )
