import numpy as np

from jaxopt_suite import sets
from tests.contracts.cases import Function

NO_PADDING = {"E6": "each entry of a cost competes for the vertex, so none is padding"}


def case(kind, wrong, *, shape=(4,), fields=None, static=None):
    def vertex(c, **arguments):
        return kind(**arguments).linear_min(c)

    return Function(
        name=f"sets.{kind.__name__}",
        fn=vertex,
        data=lambda rng: {"c": 3 * rng.normal(size=shape)} | (fields or {}),
        static=static or {},
        integers=("c",),
        wrong=wrong | {"c": "text"},
        loss=np.sum,
        wrt=(),
        exempt=NO_PADDING,
    )


RADIUS, SQUARE, RAMP = {"radius": 1.5}, (3, 3), np.arange(4.0, 0, -1)
CASES = [
    case(sets.LpBall, {"p": 0.5}, fields=RADIUS, static={"p": 3}),
    case(sets.Ellipsoid, {"center": np.ones(3)}, fields={"matrix": np.diag(RAMP)}),
    case(sets.Hypersimplex, {"k": 0, "at_most": 1}, fields=RADIUS, static={"k": 2}),
    case(sets.KSparsePolytope, {"k": 1.5}, fields=RADIUS, static={"k": 2}),
    case(sets.OrderedWeightBall, {"radius": -1.0}, fields={"weights": RAMP}),
    case(sets.ConvexHull, {"points": RAMP}, fields={"points": np.diag(RAMP)}),
    case(sets.Cardinality, {"k": -1}, fields={"k": 2.0}),
    case(sets.Knapsack, {"budget": RAMP}, fields={"costs": RAMP, "budget": 4.5}),
    case(
        sets.PartitionMatroid,
        {"groups": RAMP},
        fields={"groups": np.array([0, 1, 0, 1]), "limits": np.ones(2)},
    ),
    case(sets.BirkhoffPolytope, {}, shape=SQUARE),
    case(sets.NuclearBall, {"lanczos_steps": 1}, shape=(3, 2), fields=RADIUS),
    case(sets.Spectraplex, {"radius": RAMP}, shape=SQUARE, fields=RADIUS),
    case(sets.Fantope, {"k": 0}, shape=SQUARE, static={"k": 2}),
    case(sets.Product, {"factors": [1]}, static={"factors": sets.Simplex()}),
]
