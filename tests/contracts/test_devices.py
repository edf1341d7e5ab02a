"""What a CPU can check for accelerators (rows A1 to A3), and for a sharded batch (E7)."""

import re

import jax
import jax.extend
import numpy as np
import pytest
from jax import lax

from jaxopt_suite import Status
from tests.contracts.cases import Function, Solver, row
from tests.contracts.test_everything import comparable
from tests.support import ROOT, assert_close, gathers, sharded, stack

pytestmark = pytest.mark.devices
PACKAGE = str(ROOT / "jaxopt_suite")
PRODUCTS = "dot_general", "conv_general_dilated"


def batched_with_gradient(case):
    def one(data):
        def loss(moving):
            result = case(data | moving)
            return case.loss(result) if moving else 0.0, comparable(result)

        return jax.grad(loss, has_aux=True)({k: data[k] for k in case.wrt})

    return jax.jit(jax.vmap(one))


def equations(jaxpr, seen):
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner, seen)


def origin(equation):
    """The innermost line of this project that made an equation."""
    frames = equation.source_info.traceback.frames
    ours = (x for x in frames if x.file_name.startswith((PACKAGE, str(ROOT / "tests"))))
    return next((f"{x.file_name}:{x.line_num}" for x in ours), "")


@row("A1", Function)
@pytest.mark.usefixtures("x64")
def test_a1_a2_it_lowers_for_accelerators_with_exact_products(case, monkeypatch):
    # No other test of this target traces with float64 on, so no CPU's trace is reused.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    data = jax.tree.map(
        lambda x: np.float32(x) if type(x) is float else x, case.sample(0)
    )
    traced = batched_with_gradient(case).trace(stack(data, data))
    found = list(equations(traced.jaxpr.jaxpr, set()))

    def is_wide(x):
        wide = getattr(x, "dtype", None) in (np.float64, np.complex128)
        return wide and not x.weak_type

    assert not {origin(x) for x in found if any(is_wide(v.aval) for v in x.outvars)}
    products = [x for x in found if x.primitive.name in PRODUCTS]
    rounded = {origin(x) for x in products if x.params["precision"] is None}
    if not isinstance(case, Solver):  # a solver also answers for the user's functions
        rounded = {x for x in rounded if x.startswith(PACKAGE)}
    assert bool(rounded) == ("A2" in case.exempt), rounded

    if any("callback" in x.primitive.name for x in found):  # which only a device lowers
        on_host = (ROOT / "docs/limits.md").read_text().partition("on the host.**")[2]
        assert case.name.partition(".")[2] in on_host.partition("\n- ")[0]
        return
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not re.findall(r"custom_call @(?:lapack|jaxopt_suite)\w*", text)


@pytest.fixture
def tf32(monkeypatch):
    """A product that is not set to "highest" rounds its operands to 10 bits."""
    bind = lax.dot_general_p.bind

    def rounding(*operands, precision, **params):
        if precision != (lax.Precision.HIGHEST,) * 2:
            operands = (lax.reduce_precision(x, 8, 10) for x in operands)
        return bind(*operands, precision=precision, **params)

    monkeypatch.setattr(lax.dot_general_p, "bind", rounding)
    with jax.default_matmul_precision("tensorfloat32"):  # so no other trace is reused
        yield


def takes_functions(case):
    return case.is_optimal and any(map(callable, case.static.values()))


@row("A3", Solver, takes_functions)
@pytest.mark.usefixtures("tf32")
def test_a3_rounded_products_of_the_users_give_no_false_solution(case):
    assert "jax_default_matmul_precision" in Status.STALLED.message
    assert "jax_default_matmul_precision" in Status.MAX_STEPS.message
    for seed in range(8):
        data = case.sample(seed)
        found = case(data)
        if found.status not in (Status.STALLED, Status.MAX_STEPS):
            assert found.status == Status.SOLVED
            assert case.is_optimal(data, found), seed


def check_sharded(case, axis_type):
    data, fn = stack(*map(case.sample, range(4))), batched_with_gradient(case)
    expected = fn(data)
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
    with jax.set_mesh(mesh):
        compiled = fn.lower(data := sharded(data, mesh)).compile()
        assert_close(compiled(data), expected, 10 * case.tolerance)
    assert bool(gathers(compiled)) == ("E7 gathers" in case.exempt), gathers(compiled)


@row("E7", Function)
def test_e7_a_batch_is_solved_where_it_lies_with_explicit_axes(case):
    check_sharded(case, jax.sharding.AxisType.Explicit)
