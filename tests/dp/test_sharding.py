import json

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_suite import dp
from tests.dp import sharded
from tests.dp.test_inventory import random_case
from tests.processes import run_in_two_processes
from tests.support import assert_close, run_python, two_devices

REPORT = """
import json
from tests.dp import sharded
print("RESULT", json.dumps(sharded.on_all_devices()))
"""


def by_numpy(count):
    costs = np.asarray(sharded.cost(sharded.DEMANDS), float)[:count]
    return pytest.approx([costs.mean(), costs.std(ddof=1) / count**0.5, count], 1e-6)


def assert_as_on_one_device(printed):
    found = json.loads(printed.partition("RESULT")[2].splitlines()[0])
    for name, expected in sharded.estimates(None).items():
        assert found.pop(name) == pytest.approx(expected, 2e-7), name
    assert found == dict.fromkeys(("global array", "shard_map", "pmap"), by_numpy(1000))


@pytest.mark.xdist_group("sharding")
def test_four_devices_give_the_estimate_of_one():
    assert sharded.estimates(None)["stored"] == by_numpy(1003)
    done = run_python(REPORT, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert_as_on_one_device(done.stdout)


@pytest.mark.xdist_group("sharding")
def test_two_processes_give_the_estimate_of_one():
    for printed in run_in_two_processes(REPORT):
        assert_as_on_one_device(printed)


def test_a_paired_estimate_and_its_gradient_pass_through_the_devices():
    def gap(capacity, devices):
        options = {"args": (capacity,), "baseline_fn": lambda x, _: x[0] * capacity}
        return dp.saa_evaluate(
            sharded.cost, sharded.DEMANDS, **options, devices=devices
        ).mean

    slope = jax.jit(jax.value_and_grad(gap), static_argnums=1)
    assert_close(slope(8.0, tuple(jax.devices("cpu"))), slope(8.0, None))


def test_scenarios_on_a_mesh_with_explicit_axes_are_accepted():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    costs = jax.device_put(np.arange(4.0), NamedSharding(mesh, PartitionSpec("x")))
    assert dp.saa_evaluate(abs, costs, devices=mesh.devices).mean == 1.5


def test_the_shared_first_day_is_chosen_across_devices():
    arrays, customer = random_case(0)
    customer |= {"initial_level": 5.0, "stockout_cost": 9.0, "penalty": 0.0}
    # The first device would not visit by itself.
    arrays[0][:6], arrays[0][6:], arrays[1][:, 0] = 0, 10, 3

    def options(*arrays, **more):
        result = dp.inventory_reinsertion(
            *arrays, **customer, shared_first_day=True, **more
        )
        return result.option

    spec = PartitionSpec("devices")
    found = jax.shard_map(
        lambda *own: options(*own, axis_name="devices"),
        mesh=two_devices(),
        in_specs=spec,
        out_specs=spec,
    )
    found = np.asarray(jax.jit(found)(*arrays))
    np.testing.assert_array_equal(found, options(*arrays))
    assert (found[:, 0] == 0).all()


def test_an_axis_that_is_not_mapped_is_refused():
    with pytest.raises(ValueError, match=r"axis_name must name an axis.*'x'"):
        dp.saa_estimate([1.0, 2.0], axis_name="x")
