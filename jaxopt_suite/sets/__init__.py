"""Convex sets, as Equinox modules, each with what it can do cheaply.

`violation` measures a point, `project` gives the nearest one, and `linear_min` is the
oracle of `solvers.frank_wolfe`. `layers.ProjectionLayer` projects on intersections of
equalities, inequalities, cones, boxes, simplices, L1 and L2 balls, and your own
subclasses of `ConvexSet`.
"""

from jaxopt_suite.sets._affine import Equality, Inequality, SecondOrderCone
from jaxopt_suite.sets._base import ConvexSet
from jaxopt_suite.sets._budgets import Cardinality, Knapsack, PartitionMatroid
from jaxopt_suite.sets._curved import Ellipsoid, LpBall
from jaxopt_suite.sets._matrices import (
    BirkhoffPolytope,
    Fantope,
    NuclearBall,
    Spectraplex,
)
from jaxopt_suite.sets._polytopes import (
    ConvexHull,
    Hypersimplex,
    KSparsePolytope,
    OrderedWeightBall,
)
from jaxopt_suite.sets._pytrees import Product
from jaxopt_suite.sets._rows import Rows
from jaxopt_suite.sets._simple import Box, L1Ball, L2Ball, Simplex

__all__ = [
    "BirkhoffPolytope",
    "Box",
    "Cardinality",
    "ConvexHull",
    "ConvexSet",
    "Ellipsoid",
    "Equality",
    "Fantope",
    "Hypersimplex",
    "Inequality",
    "KSparsePolytope",
    "Knapsack",
    "L1Ball",
    "L2Ball",
    "LpBall",
    "NuclearBall",
    "OrderedWeightBall",
    "PartitionMatroid",
    "Product",
    "Rows",
    "SecondOrderCone",
    "Simplex",
    "Spectraplex",
]
