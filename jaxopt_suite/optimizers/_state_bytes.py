"""The memory that an optimizer's state takes."""

from typing import Any

import jax
import optax

from jaxopt_suite._core import checks


def state_bytes(optimizer: optax.GradientTransformation, params: Any) -> int:
    """Returns the size of any optimizer's state, without allocating it.

    Args:
        optimizer: An optax transformation.
        params: The parameters, or their `jax.ShapeDtypeStruct` objects.

    Returns:
        The number of bytes, on one worker. A step's temporary arrays are not counted.

    Examples:
        >>> import jax
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> params = jax.ShapeDtypeStruct((2048, 1024), "float32")
        >>> optimizers.state_bytes(optax.adam(1e-3), params)
        16777220
        >>> optimizers.state_bytes(optimizers.dct_adamw(1e-3, rank=256), params)
        4195332
    """
    checks.optimizer("optimizer", optimizer)
    state = jax.eval_shape(optimizer.init, params)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
