"""Routing instances with uncertain demand, for the examples."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import io


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", help="a .vrp file; without it an instance is generated"
    )
    parser.add_argument(
        "--rounding",
        choices=("nearest", "none", "dimacs"),
        default="nearest",
        help="of the file's distances; the CMT and Golden sets need none",
    )


def load(options: argparse.Namespace, customers: int) -> io.RoutingInstance:
    """Reads the user's file, or scatters customers around a few towns."""
    if options.data:
        try:
            return io.read_vrplib(options.data, rounding=options.rounding)
        except (OSError, ValueError) as error:
            raise SystemExit(error) from None
    rng = np.random.default_rng(0)
    towns = rng.uniform(100, 900, (8, 2))
    points = rng.normal(towns[rng.integers(len(towns), size=customers + 1)], 90)
    points[0] = 500
    return io.RoutingInstance(
        name=f"generated-n{customers + 1}",
        distances=np.linalg.norm(points[:, None] - points, axis=-1).round(),
        demands=np.append(0, rng.integers(5, 60, customers)),
        capacity=200.0,
        coordinates=points,
        max_duration=None,
        service_time=0.0,
        max_vehicles=None,
    )


def draw_demands(
    key: jax.Array, instance: io.RoutingInstance, *count: int
) -> jax.Array:
    """Draws each demand between half and one and a half times its nominal value."""
    shape = *count, len(instance.demands)
    demands = instance.demands * jax.random.uniform(key, shape, minval=0.5, maxval=1.5)
    if np.issubdtype(instance.demands.dtype, np.integer):
        demands = demands.round()
    return jnp.minimum(demands, instance.capacity)
