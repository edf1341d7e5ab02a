"""The E rows, for functions, modules and solvers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxopt_suite import Solution
from tests.contracts.cases import Function, Solver, float_arguments, poisoned, row
from tests.support import assert_close, count_compilations, stack, take, two_devices


def comparable(result):
    """Leaves out what rounding may change freely: a solver's steps and residual."""
    if isinstance(result, Solution):
        return result.x, result.value, result.status
    return result


def float_dtypes(result):
    leaves = jax.tree.leaves(result)
    return {x.dtype.name for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)}


@row("E1", Function)
def test_e1_jit_vmap_and_shard_map_give_the_eager_result(case):
    samples = case.sample(0), case.sample(1)
    eager = stack(*(comparable(case(data)) for data in samples))
    if isinstance(case(samples[0]), Solution):
        assert isinstance(case, Solver), "Register it as a Solver, for the S rows."
    assert_close(comparable(case.compiled(samples[0])), take(eager, 0), case.tolerance)
    assert_close(comparable(case.batched(stack(*samples))), eager, case.tolerance)

    def on_device(data):
        result = case(jax.tree.map(lambda x: x[0], data))
        return jax.tree.map(lambda x: x[None], result)

    spec = PartitionSpec("devices")
    sharded = jax.shard_map(
        on_device, mesh=two_devices(), in_specs=spec, out_specs=spec
    )
    assert_close(comparable(jax.jit(sharded)(stack(*samples))), eager, case.tolerance)


@pytest.mark.devices
@row("E1", Function, lambda case: case.wrt)
def test_e1_a_gradient_can_be_traced_inside_shard_map(case):
    def on_device(data):
        data = jax.tree.map(lambda x: x[0], data)
        grads = jax.grad(case.objective)({k: data[k] for k in case.wrt}, data)
        return jax.tree.map(lambda x: x[None], grads)

    spec, data = PartitionSpec("devices"), stack(case.sample(0), case.sample(1))
    sharded = jax.shard_map(
        on_device, mesh=two_devices(), in_specs=spec, out_specs=spec
    )
    found = jax.eval_shape(sharded, data)
    chex.assert_trees_all_equal_shapes(found, {k: data[k] for k in case.wrt})


@row("E2", Function)
def test_e2_new_values_compile_nothing(case):
    first, second = case.sample(0), case.sample(1)
    second = jax.tree.map(lambda x: 1.01 * x if type(x) is float else x, second)
    case(first), case.compiled(first)
    with count_compilations() as compilations:
        case(second), case.compiled(second)
    assert not compilations


@row("E3", Function)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_e3_the_result_has_the_dtype_of_the_data(case, dtype):
    data = case.sample(0, dtype)
    assert float_dtypes(jax.eval_shape(lambda: case(data))) == {dtype}


@row("E3", Function)
def test_e3_integers_are_data(case):
    data = case.sample(0)
    whole = {name: data[name] for name in case.integers}
    whole = jax.tree.map(lambda x: np.ceil(x).astype(int), whole)
    as_floats = jax.tree.map(lambda x: x.astype(np.float32), whole)
    found, expected = case(data | whole), case(data | as_floats)
    assert float_dtypes(found) == {"float32"}
    assert_close(comparable(found), comparable(expected), case.tolerance)


@row("E4", Function)
def test_e4_a_wrong_argument_is_refused_by_name(case):
    assert case.wrong
    for name, value in case.wrong.items():
        with pytest.raises(
            (ValueError, TypeError), match=rf"(?s)\b{name}\b.*(got|holds)"
        ):
            jax.eval_shape(lambda data: case(data, **{name: value}), case.sample(0))  # noqa: B023


@row("E5", Function)
def test_e5_bad_values_stay_in_their_batch_element(case):
    good, other = case.sample(0), case.sample(1)
    expected = take(case.batched(stack(good, other)), 0)
    sensitive = float_arguments(other) if case.sensitive is None else case.sensitive
    for name in float_arguments(other):
        for value in (np.nan, np.inf, -np.inf, -1.0, 0.0, 3e38):
            found = case.batched(stack(good, poisoned(other, name, value)))
            chex.assert_trees_all_equal(take(found, 0), expected)
            if np.isnan(value) and name in sensitive:
                if isinstance(found, Solution):
                    assert not found.success[1], name
                else:
                    assert any(np.isnan(x[1]).any() for x in jax.tree.leaves(found)), (
                        name
                    )


@row("E6", Function)
def test_e6_padding_changes_nothing(case):
    data = case.padded(case.sample(0))
    moving = {name: data[name] for name in case.wrt}
    value, grads = jax.jit(jax.value_and_grad(case.objective))(moving, data)
    assert_close(value, case.loss(case(case.sample(0))), case.tolerance)
    chex.assert_tree_all_finite(grads)
