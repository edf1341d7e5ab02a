"""Two `jax.distributed` processes on the loopback interface."""

import concurrent.futures
import socket

from tests.support import run_python

_PROGRAM = """
import jax
jax.distributed.initialize(
    {address!r},
    num_processes=2,
    process_id={rank},
    coordinator_bind_address={address!r},
    cluster_detection_method="deactivate",
    initialization_timeout=60,
)
assert (jax.device_count(), jax.local_device_count()) == (2, 1)
{code}
jax.distributed.shutdown()
"""


def run_in_two_processes(code):
    """Runs code in both, with one CPU device each, and returns what each printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(rank):
        program = _PROGRAM.format(address=address, rank=rank, code=code)
        return run_python(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1").stdout

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
