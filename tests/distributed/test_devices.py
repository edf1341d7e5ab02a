import json

import numpy as np
import pytest

from tests.distributed import problems
from tests.processes import run_in_two_processes
from tests.support import run_python

pytestmark = [pytest.mark.devices, pytest.mark.xdist_group("nodes")]
REPORT = """
import json, jax
from tests.distributed import problems
print("RESULT", json.dumps(problems.{}(jax.devices())))
"""


def parsed(printed):
    return [json.loads(x.splitlines()[0]) for x in printed.split("RESULT")[1:]]


def test_four_devices_equal_the_simulation_and_only_neighbours_talk():
    code = REPORT.format("results") + REPORT.format("collectives_in_the_loop")
    done = run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    found, collectives = parsed(done.stdout)
    np.testing.assert_allclose(found, problems.results(None), 1e-4, 1e-6)
    assert collectives == ["collective-permute"] * 6  # two rounds of three


def test_two_processes_equal_the_simulation():
    for printed in run_in_two_processes(REPORT.format("results")):
        np.testing.assert_allclose(*parsed(printed), problems.results(None), 1e-4, 1e-6)
