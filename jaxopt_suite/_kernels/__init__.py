"""Native kernels, their loader, and the JAX fallback of each."""

from jaxopt_suite._kernels import _digits as digits
from jaxopt_suite._kernels._batch import (
    batch_size,
    map_batch,
    run_batched,
    run_looped,
    with_batch_rule,
)
from jaxopt_suite._kernels._call import native_call
from jaxopt_suite._kernels._cuda import choose_with_cuda
from jaxopt_suite._kernels._inventory import (
    ANY_OPTION,
    NO_VISIT,
    Customer,
    solve_inventory,
)
from jaxopt_suite._kernels._loader import (
    Backend,
    Implementation,
    QPMethod,
    choose_implementation,
    describe,
)
from jaxopt_suite._kernels._minplus import minplus
from jaxopt_suite._kernels._parabolas import lower_envelope
from jaxopt_suite._kernels._shards import may_be_sharded, mesh_of
from jaxopt_suite._kernels._simplices import simplex_thresholds
from jaxopt_suite._kernels._split import solve_split
from jaxopt_suite._kernels._split_plan import (
    OVERLOADED,
    ROUTE_START,
    SplitPlan,
    plan_split,
    tour_legs,
)
from jaxopt_suite._kernels._varying import in_shard_map, vary_like

__all__ = [
    "ANY_OPTION",
    "NO_VISIT",
    "OVERLOADED",
    "ROUTE_START",
    "Backend",
    "Customer",
    "Implementation",
    "QPMethod",
    "SplitPlan",
    "batch_size",
    "choose_implementation",
    "choose_with_cuda",
    "describe",
    "digits",
    "in_shard_map",
    "lower_envelope",
    "map_batch",
    "may_be_sharded",
    "mesh_of",
    "minplus",
    "native_call",
    "plan_split",
    "run_batched",
    "run_looped",
    "simplex_thresholds",
    "solve_inventory",
    "solve_split",
    "tour_legs",
    "vary_like",
    "with_batch_rule",
]
