"""Estimates one tour's cost in several ways, on 4 devices or in two processes."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxopt_suite import dp

_RNG = np.random.default_rng(0)
DISTANCES = _RNG.uniform(1, 9, (6, 6)).astype(np.float32)
DEMANDS = _RNG.uniform(1, 5, (1003, 6)).astype(np.float32)


def cost(demands, capacity=8.0):
    return dp.split(np.arange(1, 6), demands, DISTANCES, capacity, penalty=2.0).cost


def drawn_cost(key):
    return cost(jax.random.uniform(key, (6,), minval=1, maxval=5))


def numbers(estimate):
    return [
        float(x)
        for x in (estimate.mean, estimate.standard_error, estimate.num_scenarios)
    ]


def estimates(devices):
    """Neither 2 nor 4 divides the 1003 scenarios, or their 7 chunks."""
    options = {"key": jax.random.key(0), "chunk_size": 150, "devices": devices}
    return {
        "stored": numbers(dp.saa_evaluate(cost, DEMANDS, devices=devices)),
        "drawn": numbers(dp.saa_simulate(drawn_cost, 1003, **options)),
    }


def on_all_devices():
    """Returns `estimates`, and those of the first 1000 scenarios by other means."""
    devices = jax.devices()
    sharding = NamedSharding(Mesh(np.array(devices), ("x",)), PartitionSpec("x"))
    rows = DEMANDS[:1000]
    spread = jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)

    def estimate(demands):
        return dp.saa_estimate(cost(demands), axis_name="x")

    by_hand = jax.shard_map(
        estimate, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=PartitionSpec()
    )
    own = np.stack([shard.data for shard in spread.addressable_shards])
    mapped = jax.pmap(estimate, "x")(own)
    return estimates(devices) | {
        "global array": numbers(dp.saa_evaluate(cost, spread, devices=devices)),
        "shard_map": numbers(jax.jit(by_hand)(spread)),
        "pmap": numbers(jax.tree.map(lambda x: np.asarray(x)[-1], mapped)),
    }
