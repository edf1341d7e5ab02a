"""Choosing a projection layer's penalty on sample inputs."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import Status, checks, jit
from jaxopt_suite.layers._frozen import thaw
from jaxopt_suite.layers._pinet._layer import Data, ProjectionLayer, method_for

# About what a Newton step on one sample costs, in splitting steps of a batch.
_NEWTON_COST = 20


class _Trial(NamedTuple):
    effort: tuple[float, float]  # the residual that is left, and then the steps
    rho: float
    layer: ProjectionLayer


@jit
def _effort(layer: ProjectionLayer, raw: Array, data: Any) -> tuple[Array, ...]:
    solution = jax.vmap(layer.solve)(raw, data)
    return solution.status, solution.steps, solution.residual


def autotune(
    layer: ProjectionLayer, raw: ArrayLike, data: Data | None = None
) -> ProjectionLayer:
    """Returns the layer with the `rho` that solves some typical samples fastest.

    It tries a logarithmic grid around the present value and then a finer one, 13 solves
    of the batch in all. It counts steps and not time, so the result is reproducible.
    Where the steps run out, the smaller residual wins. Call it outside `jit`.

    Args:
        layer: The layer to tune. Its other settings stay.
        raw: Raw outputs like those to come, of shape `(samples, n)`.
        data: As for calling the layer, with a leading axis of samples on every field.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import layers, sets
        >>> layer = layers.ProjectionLayer([sets.Simplex(), sets.Box(0, 0.4)], rho=50)
        >>> raw = jax.random.normal(jax.random.key(0), (16, 5))
        >>> print(layers.autotune(layer, raw).rho < 50)
        True
    """
    checks.instance("layer", layer, ProjectionLayer, "a ProjectionLayer")
    raw = checks.shaped("raw", raw, "samples", "n")
    if any(checks.concrete(x) is None for x in jax.tree.leaves((layer, raw, data))):
        raise TypeError("autotune needs concrete arguments, got traced ones.")
    if method_for(layer.method, thaw(layer._sets), raw.shape[1]) == "qp":
        raise ValueError("layer must use splitting, got one that solves a sparse QP.")
    constraints, (rtol, atol, _) = layer.constraints, thaw(layer._settings)

    def tried(rho: float) -> _Trial:
        candidate = ProjectionLayer(
            constraints,
            method=layer.method,
            rtol=rtol,
            atol=atol,
            max_steps=layer.max_steps,
            rho=rho,
            newton_after=layer.newton_after,
        )
        status, steps, residual = map(np.asarray, _effort(candidate, raw, data))
        unsolved = status == Status.MAX_STEPS
        usable = unsolved | (status == Status.SOLVED)
        if not usable.any():
            raise ValueError(
                "raw and data must hold a sample that has a projection, got none."
            )
        after = layer.max_steps if layer.newton_after is None else layer.newton_after
        splitting = np.minimum(steps[usable], after)
        newton = steps[usable] - splitting
        # A batch splits until its slowest sample is done; the mean breaks ties.
        cost = splitting.max() + splitting.mean() / 4 + _NEWTON_COST * newton.mean()
        return _Trial((residual[unsolved].sum(), cost), rho, candidate)

    best = tried(float(layer.rho))
    for factors in 3.0 ** np.array([-4, -3, -2, -1, 1, 2, 3, 4]), [0.6, 0.8, 1.3, 1.7]:
        results = [best, *(tried(best.rho * factor) for factor in factors)]
        best = min(results, key=lambda result: result.effort)
    return best.layer
