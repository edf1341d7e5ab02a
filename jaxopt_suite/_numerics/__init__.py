"""Mathematics that several packages need.

`host_linalg` and `projections` are imported by name, as their own names are short.
"""

from jaxopt_suite._numerics._assignment import assignment
from jaxopt_suite._numerics._bisection import least_level
from jaxopt_suite._numerics._budget import Budget
from jaxopt_suite._numerics._dct import dct_makhoul, dct_matrix, idct_makhoul
from jaxopt_suite._numerics._dense import eigh, lapack, matmul, shifted_solve
from jaxopt_suite._numerics._finite import all_finite
from jaxopt_suite._numerics._gauss_newton import GaussNewton, method_for, unit_images
from jaxopt_suite._numerics._kmeans import Clusters, clusters_of, kmeans, lloyd
from jaxopt_suite._numerics._krylov import conjugate_gradients, largest_eigenvalue
from jaxopt_suite._numerics._min_norm import hull_weights, segment_weights
from jaxopt_suite._numerics._norms import largest, maximum, safe_norm, summarize
from jaxopt_suite._numerics._orthogonal import newton_schulz, random_orthogonal
from jaxopt_suite._numerics._poisson import solve_poisson
from jaxopt_suite._numerics._quantize import dequantize_rows, quantize_rows
from jaxopt_suite._numerics._regret import RegretRule, advantages, proportional
from jaxopt_suite._numerics._riccati import (
    factor_riccati,
    solve_riccati,
    times,
    transposed_times,
)
from jaxopt_suite._numerics._sampling import draw
from jaxopt_suite._numerics._spectral import (
    inverse_cholesky,
    lanczos_vector,
    singular_values,
)
from jaxopt_suite._numerics._training import (
    apply_finite_gradients,
    apply_gradients,
    descend,
)
from jaxopt_suite._numerics._triangular import cholesky, solve_lower
from jaxopt_suite._numerics._vectors import flatten

__all__ = [
    "Budget",
    "Clusters",
    "GaussNewton",
    "RegretRule",
    "advantages",
    "all_finite",
    "apply_finite_gradients",
    "apply_gradients",
    "assignment",
    "cholesky",
    "clusters_of",
    "conjugate_gradients",
    "dct_makhoul",
    "dct_matrix",
    "dequantize_rows",
    "descend",
    "draw",
    "eigh",
    "factor_riccati",
    "flatten",
    "hull_weights",
    "idct_makhoul",
    "inverse_cholesky",
    "kmeans",
    "lanczos_vector",
    "lapack",
    "largest",
    "largest_eigenvalue",
    "least_level",
    "lloyd",
    "matmul",
    "maximum",
    "method_for",
    "newton_schulz",
    "proportional",
    "quantize_rows",
    "random_orthogonal",
    "safe_norm",
    "segment_weights",
    "shifted_solve",
    "singular_values",
    "solve_lower",
    "solve_poisson",
    "solve_riccati",
    "summarize",
    "times",
    "transposed_times",
    "unit_images",
]
