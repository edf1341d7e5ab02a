"""The learnt map through which a student's features are compared with a teacher's."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks


class FeatureProjector(eqx.Module):
    """An affine map from a student's features to a teacher's, for distillation.

    Train it with the student, and drop it afterwards. Only the feature loss reaches it,
    so leave it out of the `shared` leaves of `optimizers.dto_kd`.

    Args:
        student_size: The number of the student's features.
        teacher_size: The number of the teacher's.
        key: Draws the first weights.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import layers
        >>> projector = layers.FeatureProjector(2, 4, key=jax.random.key(0))
        >>> print(f"{projector.loss(jnp.zeros(2), jnp.arange(4.0)):.3f}")
        1.000

    References:
        Hayder, Cheraghian, Petersson, Harandi and Hartley, "DTO-KD: Dynamic Trade-off
        Optimization for Effective Knowledge Distillation", ICLR 2026.
    """

    weight: Array
    bias: Array

    def __init__(self, student_size: int, teacher_size: int, *, key: Array) -> None:
        inputs = checks.count("student_size", student_size, 1)
        outputs = checks.count("teacher_size", teacher_size, 2)
        draws = jax.random.uniform(checks.key(key), (outputs, inputs), minval=-1)
        self.weight, self.bias = draws / inputs**0.5, jnp.zeros(outputs)

    def __call__(self, features: ArrayLike, *, key: Array | None = None) -> Array:
        """Maps features of shape (..., student_size) to (..., teacher_size)."""
        del key
        x = checks.shaped("features", features, ..., self.weight.shape[1])
        dtype = checks.float_dtype(x)
        product = jnp.asarray(x, dtype) @ self.weight.T.astype(dtype)
        return product + self.bias.astype(dtype)

    def loss(self, features: ArrayLike, teacher_features: ArrayLike) -> Array:
        """Returns the mean squared error of the projection, of shape (...).

        The teacher's features are first brought to mean 0 and variance 1 along their
        last axis. No gradient reaches them.
        """
        projected = self(features)
        teacher = checks.shaped("teacher_features", teacher_features, *projected.shape)
        teacher = lax.stop_gradient(jnp.asarray(teacher, projected.dtype))
        centered = teacher - teacher.mean(-1, keepdims=True)
        target = centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-6)
        return ((projected - target) ** 2).mean(-1)
