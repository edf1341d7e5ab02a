"""Mathematics that several packages need.

The modules without an underscore are imported by name.
"""

from jaxopt_suite._numerics._assignment import assignment
from jaxopt_suite._numerics._bisection import least_level
from jaxopt_suite._numerics._budget import Budget
from jaxopt_suite._numerics._dct import (
    dct_makhoul,
    dct_matrix,
    idct_makhoul,
    solve_poisson,
)
from jaxopt_suite._numerics._gauss_newton import (
    GaussNewton,
    check_factored,
    method_for,
    unit_images,
)
from jaxopt_suite._numerics._kmeans import Clusters, clusters_of, kmeans, lloyd
from jaxopt_suite._numerics._krylov import (
    conjugate_gradients,
    conjugate_residuals,
    lanczos_vector,
    largest_eigenvalue,
)
from jaxopt_suite._numerics._linalg import (
    bfgs_update,
    cholesky,
    cholesky_solve,
    cholesky_with_inverse,
    cosines,
    eigh,
    gauss_jordan,
    if_finite,
    inverse_cholesky,
    matmul,
    shifted_solve,
    singular_values,
    solve_lower,
)
from jaxopt_suite._numerics._line_search import (
    actual_reduction,
    backtrack,
    line_minimum,
)
from jaxopt_suite._numerics._norms import (
    all_finite,
    finite_or_zero,
    largest,
    maximum,
    ratio,
    safe_norm,
    summarize,
    unit,
)
from jaxopt_suite._numerics._regret import RegretRule, advantages, proportional
from jaxopt_suite._numerics._sampling import (
    draw,
    irregular,
    minibatch,
    probes,
    probes_on_device,
    top_indices,
)
from jaxopt_suite._numerics._training import (
    Descent,
    apply_finite_gradients,
    apply_gradients,
    descend,
)

__all__ = [
    "Budget",
    "Clusters",
    "Descent",
    "GaussNewton",
    "RegretRule",
    "actual_reduction",
    "advantages",
    "all_finite",
    "apply_finite_gradients",
    "apply_gradients",
    "assignment",
    "backtrack",
    "bfgs_update",
    "check_factored",
    "cholesky",
    "cholesky_solve",
    "cholesky_with_inverse",
    "clusters_of",
    "conjugate_gradients",
    "conjugate_residuals",
    "cosines",
    "dct_makhoul",
    "dct_matrix",
    "descend",
    "draw",
    "eigh",
    "finite_or_zero",
    "gauss_jordan",
    "idct_makhoul",
    "if_finite",
    "inverse_cholesky",
    "irregular",
    "kmeans",
    "lanczos_vector",
    "largest",
    "largest_eigenvalue",
    "least_level",
    "line_minimum",
    "lloyd",
    "matmul",
    "maximum",
    "method_for",
    "minibatch",
    "probes",
    "probes_on_device",
    "proportional",
    "ratio",
    "safe_norm",
    "shifted_solve",
    "singular_values",
    "solve_lower",
    "solve_poisson",
    "summarize",
    "top_indices",
    "unit",
    "unit_images",
]
