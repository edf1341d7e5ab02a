"""The divergence of a student's predictions from a teacher's."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks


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
    student = checks.real_array("student_logits", student_logits)
    teacher = checks.real_array("teacher_logits", teacher_logits)
    checks.shape("student_logits", student, ..., "classes")
    checks.shape(
        "teacher_logits", teacher, *student.shape, because="like the student's"
    )
    dtype = checks.float_dtype(student, teacher)
    scale = jnp.asarray(checks.scalar("temperature", temperature, ends="()"), dtype)
    teacher = lax.stop_gradient(jnp.asarray(teacher, dtype))
    return _divergence(jnp.asarray(student, dtype), teacher, scale)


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
