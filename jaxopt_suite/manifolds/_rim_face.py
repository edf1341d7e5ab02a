"""Faces of the polytope: what is left free by some zeros and some full columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import keep_rule, while_loop
from jaxopt_suite._kernels import Engine
from jaxopt_suite._numerics import eigh, matmul
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._rim_dual import Dual, Projection
from jaxopt_suite.manifolds._rim_sums import Sums, accuracy


class Face(NamedTuple):
    """Directions that are 0 where not `kept`, with no sum in rows or held columns."""

    kept: Array
    shares: Array  # one over each row's number of kept entries
    coupling: Array  # the pseudo-inverse that gives the held columns' multipliers

    def solve(self, v: Array, rows: Any = 0, columns: Any = 0) -> tuple[Array, Array]:
        """Returns the nearest direction to v with given sums, and its multipliers."""

        def with_rows(v: Array, rows: Any) -> Array:
            excess = jnp.where(self.kept, v, 0).sum(1) - rows
            return jnp.where(self.kept, v - (self.shares * excess)[:, None], 0)

        v = with_rows(v, rows)
        w = matmul(self.coupling, v.sum(0) - columns)
        return v - with_rows(w[None], 0), w


def face_of(kept: Array, held: Array, dtype: Any) -> Face:
    """Inverts the Laplacian of the graph in which a row joins the columns it keeps."""
    mask = kept.astype(dtype)
    shares = ratio(1, mask.sum(1))
    links = matmul(mask.T, shares[:, None] * mask)
    links -= jnp.diag(jnp.diag(links))
    degrees = links.sum(1)
    scale = jnp.where(held, ratio(1, jnp.sqrt(degrees)), 0)
    values, vectors = eigh(scale[:, None] * (jnp.diag(degrees) - links) * scale)
    vectors = scale[:, None] * vectors
    inverted = jnp.where(values > 100 * jnp.finfo(dtype).eps, ratio(1, values), 0)
    return Face(kept, shares, matmul(vectors * inverted, vectors.T))


class Descent(NamedTuple):
    """The face of steepest descent, and the forces that hold a step in it."""

    face: Face
    pressure: Array  # on the entries that stay 0
    w: Array  # on the columns that stay at a bound


def steepest_face(
    x: Array, gradient: Array, sums: Sums, w: Array | None, engine: Engine
) -> tuple[Descent, Array]:
    """Projects the descent direction onto the cone of feasible ones, starting at w."""
    columns = x.sum(0)
    near = 2 * accuracy(x.dtype) * sums.column_scale(columns)
    lower = jnp.where((columns <= sums.lower + near) & (sums.lower > 0), 0, -jnp.inf)
    upper = jnp.where(columns >= sums.upper - near, 0, jnp.inf)
    limits = Sums(jnp.zeros_like(sums.rows), lower, upper).astype(x.dtype)
    cone = Projection(-gradient, limits, engine, x > 0)

    def unsettled(dual: Dual) -> Array:
        entries = cone.unclipped(dual)
        terms = abs(gradient) + abs(dual.w) + abs(dual.peaks)[:, None]
        kept = cone.kept(entries)
        noise = 4 * jnp.finfo(x.dtype).eps * jnp.where(kept, terms, 0).sum(0)
        size = jnp.where(kept, abs(entries), 0).sum() / x.shape[1]
        return (cone.errors(dual) > 1e-3 * size + noise).any()

    dual = while_loop(unsettled, cone.accelerated_step, cone.start(w), max_steps=300)
    entries, held = cone.unclipped(dual), cone.active(dual) != 0
    kept = cone.kept(entries)
    face = face_of(kept, held, x.dtype)
    found = Descent(face, jnp.where(kept, 0, entries), jnp.where(held, dual.w, 0))
    return found, ~unsettled(dual)


@jax.custom_jvp
def _projected(x: Array, w: Array, side: Array, z: Array, sums: Sums) -> Any:
    return x, w


@_projected.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    x, _, side = jax.lax.stop_gradient(primals[:3])
    z, sums = tangents[3:]
    columns = jnp.where(side > 0, sums.upper, sums.lower)
    change = face_of(x > 0, side != 0, x.dtype).solve(z, sums.rows, columns)
    return keep_rule(_projected)(*primals), change


def with_derivative(
    solved: Projection, dual: Dual, z: Array, sums: Sums
) -> tuple[Array, Array]:
    """Returns the projection and its multipliers, affine in the data within a face."""
    x, side = solved.matrix(dual), solved.active(dual)
    return keep_rule(_projected)(x, dual.w, side, z, sums)
