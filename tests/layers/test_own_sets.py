"""A user's subclass of `sets.ConvexSet` in a `ProjectionLayer`, against Clarabel."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import Status, layers, sets

pytestmark = pytest.mark.usefixtures("x64")


class Slab(sets.ConvexSet):
    """|normal . x| <= width, by its projection alone."""

    normal: jax.Array
    width: float

    def project(self, x):
        along = self.normal @ x
        excess = along - jnp.clip(along, -self.width, self.width)
        return x - excess * self.normal / (self.normal @ self.normal)


class Ellipse(sets.ConvexSet):
    """|M x - centre| <= 1 and x[0] >= 0, by its rows."""

    M: jax.Array
    centre: jax.Array

    def rows(self, n):
        inside = sets.Rows(self.M, -self.centre, within=sets.L2Ball(1.0))
        return [inside, sets.Rows(np.eye(1, n), lower=0.0)]


def nearest(raw, M, centre, normal, width):
    y = cp.Variable(len(raw))
    rows = [cp.norm(M @ y - centre) <= 1, y[0] >= 0, cp.abs(normal @ y) <= width]
    problem = cp.Problem(cp.Minimize(cp.norm(y - raw)), [*rows, cp.sum(y) == 0.1])
    problem.solve(cp.CLARABEL)
    return y.value


def test_own_sets_give_the_projection_its_derivative_and_a_status():
    rng = np.random.default_rng(0)
    M, normal = 3 * rng.normal(size=(3, 4)), rng.normal(size=4)
    own = {"slab": Slab(normal, 0.2), "ellipse": Ellipse(M, np.zeros(3))}
    layer = layers.ProjectionLayer(own | {"sum": sets.Equality(np.ones((1, 4)), 0.1)})

    @jax.jit
    def project(raw, M, centre, width):
        def point(t):
            ellipse = {"M": M * (1 + t), "centre": centre}
            found = layer.solve(raw, {"ellipse": ellipse, "slab": {"width": width + t}})
            return found.x, found

        return jax.jvp(point, (0.0,), (1.0,), has_aux=True)[1:]

    for raw, centre in zip(
        rng.normal(size=(8, 4)), rng.normal(size=(8, 3)) / 4, strict=True
    ):
        dx, found = project(raw, M, centre, 0.3)
        assert found.check().violation.max() < 1e-7
        np.testing.assert_allclose(
            found.x, nearest(raw, M, centre, normal, 0.3), atol=1e-4
        )
        ahead, behind = (
            project(raw, M * (1 + t), centre, 0.3 + t)[1].x for t in (1e-4, -1e-4)
        )
        np.testing.assert_allclose(dx, (ahead - behind) / 2e-4, atol=1e-3)
    assert project(raw, M, centre + 1e3, 0.3)[1].status == Status.INFEASIBLE


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (sets.Rows(np.eye(2)), "list of sets.Rows"),
        ([sets.Rows(np.eye(3))], "matrix of Own.rows"),
        ([sets.Rows(np.eye(2), upper=np.ones(3))], "upper in Own.rows"),
        ([sets.Rows(np.eye(2), lower=0, within=sets.L2Ball())], "got both"),
        ([sets.Rows(np.eye(2), within=abs)], "a set with `project`"),
    ],
)
def test_malformed_rows_are_refused(rows, message):
    class Own(sets.ConvexSet):
        def rows(self, n):
            return rows

    with pytest.raises((TypeError, ValueError), match=message):
        layers.ProjectionLayer(Own())(jnp.ones(2))


def test_a_set_needs_a_projection_or_rows():
    class Nothing(sets.ConvexSet):
        pass

    with pytest.raises(TypeError, match="`project` or `rows`"):
        layers.ProjectionLayer(Nothing())(jnp.ones(2))


def test_the_products_of_an_own_set_are_in_full_precision():
    layer = layers.ProjectionLayer([Slab(np.ones(3), 0.2), sets.Box(0, 1)])
    traced = jax.make_jaxpr(jax.grad(lambda raw: layer(raw).sum()))(np.ones(3))
    assert "precision=(Precision.HIGHEST" in str(traced)
    assert "precision=None" not in str(traced)
