"""Problems of `make fuzz` that come up about once in 100,000, and are hard."""

import jax
import pytest

from tests.fuzz.harness import families

RARE = {
    "a slope under the tolerance of a far point": ("kernel, admm", "float64", 11, 1239),
    "a conflict, seen from far along a ray": ("kernel, admm", "float32", 11, 621),
    "a column of noise, at its bound": ("kernel, admm", "float64", 11, 2587),
    "an inactive big-M row in a derivative": ("kernel, tiny", "float64", 12, 1009),
    "a ray that rounding has curved": ("kernel, medium", "float32", 32, 70944),
    "a far vertex that hides a slope": ("kernel, medium", "float32", 32, 38290),
}


@pytest.mark.parametrize("case", RARE.values(), ids=RARE)
def test_no_wrong_result(case):
    label, dtype, seed, index = case
    (family,) = (x for x in families() if x.name == f"qp.solve_qp:{label}")
    _, data, truth = family.problem(dtype, seed, index)
    with jax.enable_x64(dtype == "float64"):
        family.judge(data, truth, jax.device_get(jax.jit(family.solve)(data)))
