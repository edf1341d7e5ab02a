"""Several losses at once: their values, their gradients, and that of distillation."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks

# A divergence may round to 0 or a little below. Far below, it is no such loss at all.
_FLOOR, _CLEARLY_NEGATIVE = 1e-8, -1e-2


def weights_dtype(params: Any) -> np.dtype:
    """Returns float64 if a parameter has it, and otherwise float32."""
    return checks.float_dtype(*map(jnp.asarray, jax.tree.leaves(params)))


def loss_values(
    name: str, values: Any, count: int | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Accepts a vector of losses, or a tuple or list of scalars."""
    if isinstance(values, tuple | list) and values:
        scalars = [checks.real_array(name, value) for value in values]
        for scalar in scalars:
            checks.shape(f"each loss in {name}", scalar)
        values = jnp.stack(scalars)
    array = checks.shaped(
        name, values, count or "losses", because="with one scalar for a loss"
    )
    return jnp.asarray(array, checks.float_dtype(array) if dtype is None else dtype)


def floored(values: Array) -> Array:
    """Returns losses that can be divided by. They keep their gradients."""
    raised = _FLOOR + (values - lax.stop_gradient(values))
    raised *= jnp.where(values < _CLEARLY_NEGATIVE, jnp.nan, 1)
    return jnp.where(values < _FLOOR, raised, values)


def least_weight(min_weight: Any, count: int, dtype: DTypeLike) -> Array:
    """Returns the least weight, or NaN for a traced one that no weights can meet."""
    least = jnp.asarray(min_weight, dtype)
    return jnp.where((least >= 0) & (least <= 1 / count), least, jnp.nan)


def multi_value_and_grad(
    loss_fn: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any, Any]]:
    """Differentiates several losses, with one forward pass for all.

    Args:
        loss_fn: `loss_fn(params, ...)` gives a vector of losses, or a tuple of scalars.
            Of an Equinox model, the float arrays are the parameters, and the other
            leaves have None as their gradient.
        has_aux: Whether it gives a pair of those and anything else.

    Returns:
        A function of the same arguments that gives `values, grads, loss_grads`: the
        vector of losses (with `has_aux`, the pair), the gradient of their sum, and the
        gradient of each, stacked along a first axis of every leaf.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> differentiate = optimizers.multi_value_and_grad(lambda x: (x**2, 5 * x))
        >>> print(*differentiate(jnp.array(3.0)))
        [ 9. 15.] 11.0 [6. 5.]
    """
    checks.function("loss_fn", loss_fn)
    checks.flag("has_aux", has_aux)

    def differentiate(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        # A gradient has its parameter's dtype, so the leaves are taken as they came.
        rest = checks.parameters("params", params)[1]
        params = jax.tree.map(
            lambda leaf, other: leaf if other is None else None, params, rest
        )

        def losses(params: Any) -> tuple[Array, Any]:
            result = loss_fn(eqx.combine(params, rest), *args, **kwargs)
            values, aux = result if has_aux else (result, None)
            return loss_values("loss_fn's result", values), aux

        values, pullback, aux = jax.vjp(losses, params, has_aux=True)
        units = jnp.diag(jnp.ones_like(values))
        (loss_grads,) = jax.vmap(pullback)(units)
        grads = jax.tree.map(lambda x: x.sum(0), loss_grads)
        return (values, aux) if has_aux else values, grads, loss_grads

    return differentiate


def distillation_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    temperature: ArrayLike = 4.0,
) -> Array:
    """Returns `T^2 KL(softmax(teacher / T) || softmax(student / T))` for each example.

    Unlike the cross-entropy with soft labels it is 0 where the two agree, which a
    method that works on relative improvements needs. No gradient reaches the teacher.

    Args:
        student_logits: Of shape (..., classes).
        teacher_logits: Of the same shape. A class at -inf in both is left out.
        temperature: T, which is positive.

    Returns:
        The losses, of shape (...), in float32 or wider.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> teacher = jnp.array([0.0, -jnp.inf])
        >>> loss = optimizers.distillation_loss(jnp.zeros(2), teacher, temperature=1.0)
        >>> print(f"{loss:.4f}")
        0.6931
    """
    student, teacher = checks.floats(
        student_logits=student_logits, teacher_logits=teacher_logits
    )
    checks.shape("student_logits", student, ..., "classes")
    checks.shape(
        "teacher_logits", teacher, *student.shape, because="like the student's"
    )
    checks.scalar("temperature", temperature, ends="()")
    scale = jnp.asarray(temperature, student.dtype)
    return _divergence(student, lax.stop_gradient(teacher), scale)


@jax.jit
def _divergence(student: Array, teacher: Array, temperature: Array) -> Array:
    def log_softmax(logits: Array) -> Array:
        absent = logits == -jnp.inf  # kept out of the temperature's derivative
        scaled = jnp.where(absent, 0, logits) / temperature
        return jax.nn.log_softmax(jnp.where(absent, -jnp.inf, scaled))

    log_student, log_teacher = log_softmax(student), log_softmax(teacher)
    gaps = jnp.where(log_teacher == -jnp.inf, 0, log_teacher - log_student)
    divergence = jnp.maximum((jnp.exp(log_teacher) * gaps).sum(-1), 0)
    return jnp.where(temperature > 0, temperature**2 * divergence, jnp.nan)
