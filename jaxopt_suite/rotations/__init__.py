"""Rotations from pairs of vectors, and from a network's outputs.

Quaternions are (x, y, z, w), as in SciPy and `jax.scipy.spatial.transform`.
"""

from jaxopt_suite.rotations._conversions import (
    geodesic_angle,
    matrix_to_quaternion,
    quaternion_to_matrix,
    quaternion_to_su2,
    su2_to_quaternion,
)
from jaxopt_suite.rotations._method import (
    Alignment,
    align_one,
    wahba,
    wahba_constraints,
)
from jaxopt_suite.rotations._representations import (
    RotationHead,
    gram_schmidt,
    qcqp_rotation,
    quad_mobius,
    svd_rotation,
    two_vec,
)
from jaxopt_suite.rotations._robust import RobustAlignment, robust_wahba

__all__ = [
    "Alignment",
    "RobustAlignment",
    "RotationHead",
    "align_one",
    "geodesic_angle",
    "gram_schmidt",
    "matrix_to_quaternion",
    "qcqp_rotation",
    "quad_mobius",
    "quaternion_to_matrix",
    "quaternion_to_su2",
    "robust_wahba",
    "su2_to_quaternion",
    "svd_rotation",
    "two_vec",
    "wahba",
    "wahba_constraints",
]
