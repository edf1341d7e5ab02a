import sys

import pytest

from tests.support import data_path, run_python

pytestmark = pytest.mark.claims

PROGRAM = """
import pathlib
import jax
from jaxopt_suite import dp
from tests.dp.oracles import best_known

instance, tour, _ = best_known("X-n101-k25")

def cost_fn(key):
    factors = jax.random.uniform(key, instance.demands.shape, minval=0.5, maxval=1.5)
    demands = (instance.demands * factors).round().clip(max=instance.capacity)
    return dp.split(tour, demands, instance.distances, instance.capacity).cost

found = dp.saa_simulate(cost_fn, 10_000_000, key=jax.random.key(0))
numbers = float(found.mean), float(found.standard_error), int(found.num_scenarios)
status = pathlib.Path("/proc/self/status").read_text()
print(*numbers, status.partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_million_scenarios_take_under_a_gigabyte():
    data_path("cvrplib/X-n101-k25.vrp")
    mean, error, count, kilobytes = map(float, run_python(PROGRAM).stdout.split())
    print(
        f"{mean:.1f} +- {error:.2f}; the process peaked at {kilobytes / 1024:.0f} MiB"
    )
    assert count == 10_000_000
    assert 0 < error < 1e-4 * mean
    assert 1024 * kilobytes < 1e9
