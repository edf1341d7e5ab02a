"""What a CPU can check for accelerators (rows A1 to A3), and sharded batches (E7)."""

import inspect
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
AUTO = jax.sharding.AxisType.Auto
PRODUCTS = "dot_general", "conv_general_dilated"
# The known exceptions, which docs/devices.md names.
NETWORKS = (
    "layers.FeatureProjector",
    "pretrained.",
)
DEFAULT_DTYPE = (  # a new layer's weights and constants follow jax_enable_x64
    *("layers.FeatureProjector", "layers.CvxpyLayer", "layers.QPLayer"),
    *("layers.ProjectionLayer", "rotations.RotationHead"),
)
GATHERED = (  # XLA does not divide an FFT, and a callback runs on one host
    *("objectives.JTFS", "objectives.scrapl_loss", "objectives.jtfs_loss"),
    *(
        "objectives.multiscale_stft_loss",
        "transport.wp_transport",
        "transport.exact_wp",
    ),
)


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
    """The innermost line outside JAX that made an equation."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    outside = (x for x in frames if "/jax/" not in x.file_name)
    return next((f"{x.file_name}:{x.line_num}" for x in outside), "")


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

    leaves = [x for x in found if not list(jax.extend.core.jaxprs_in_params(x.params))]
    wide = {origin(x) for x in leaves if any(is_wide(v.aval) for v in x.outvars)}
    wide = {x for x in wide if x.startswith(PACKAGE)}
    assert bool(wide) == case.name.startswith(DEFAULT_DTYPE), wide
    products = [x for x in found if x.primitive.name in PRODUCTS]
    rounded = {origin(x) for x in products if x.params["precision"] is None}
    if not isinstance(case, Solver):  # a solver also answers for the user's functions
        rounded = {x for x in rounded if x.startswith(PACKAGE)}
    assert bool(rounded) == case.name.startswith(NETWORKS), rounded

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


def takes_functions(case):
    return case.is_optimal and any(map(inspect.isfunction, case.static.values()))


@row("A3", Solver, takes_functions)
@pytest.mark.usefixtures("tf32")
def test_a3_rounded_products_of_the_users_give_no_false_solution(case):
    def lowered(fn):
        def rounding(*args):
            with jax.default_matmul_precision("tensorfloat32"):
                return fn(*args)

        return rounding

    names = (k for k, x in case.static.items() if inspect.isfunction(x))
    changes = {name: lowered(case.static[name]) for name in names}
    for seed in range(8):
        found = case(case.sample(seed), **changes)
        if found.status in (Status.STALLED, Status.MAX_STEPS):
            assert "jax_default_matmul_precision" in Status(int(found.status)).message
        else:  # the functions themselves are no more accurate than this
            assert_close(found.check().x, case(case.sample(seed)).x, 1e-2)


@row("E1", Solver, lambda case: case.wrt)
def test_e1_a_gradient_lowers_inside_shard_map_beside_shared_data(case):
    data, name = case.sample(0), case.wrt[0]
    gradient = jax.vmap(jax.grad(lambda x: case.objective({name: x}, data)))
    mesh, spec = jax.make_mesh((2,), ("batch",), (AUTO,)), jax.P("batch")
    divided = jax.shard_map(gradient, mesh=mesh, in_specs=spec, out_specs=spec)
    batch = stack(*4 * [data[name]])
    found = jax.jit(divided).lower(batch).out_info
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, batch)


def check_sharded(case, axis_type):
    data, fn = stack(*map(case.sample, range(4))), batched_with_gradient(case)
    expected = fn(data)
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
    with jax.set_mesh(mesh):
        compiled = fn.lower(data := sharded(data, mesh)).compile()
        assert_close(compiled(data), expected, 10 * case.tolerance)
    assert bool(gathers(compiled)) == (case.name in GATHERED), gathers(compiled)


@row("E7", Function)
def test_e7_a_batch_is_solved_where_it_lies_with_explicit_axes(case):
    check_sharded(case, jax.sharding.AxisType.Explicit)


# Inside an entry point the axes are always Auto, so a few cases stand for the rest.
@row("E7", Function, lambda case: case.name.startswith(("dp.split", "layers.", "rl.")))
def test_e7_a_batch_is_solved_where_it_lies_with_auto_axes(case):
    check_sharded(case, AUTO)
