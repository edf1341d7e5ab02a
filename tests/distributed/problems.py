"""One decentralized and one federated problem, solved on any devices."""

import re

import jax
import numpy as np

from jaxopt_suite import distributed

_RNG = np.random.default_rng(0)
FEATURES, TARGETS = _RNG.normal(size=(8, 6, 3)), _RNG.normal(size=(8, 6))
# On four devices, the ring needs two exchanges and the chord a third.
NETWORK = distributed.Network.from_edges(
    [(i, (i + 1) % 8) for i in range(8)] + [(0, 5)], 8
)


def lasso(devices, **settings):
    loss = distributed.LeastSquares(FEATURES, TARGETS)
    return distributed.ds_admm(
        loss, distributed.ElasticNet(0.02), NETWORK, devices=devices, **settings
    )


def misfit(x, own):
    return ((own[0] @ x - own[1]) ** 2).mean()


def regression(devices):
    return distributed.icgm(
        misfit,
        np.zeros(3),
        (FEATURES, TARGETS),
        key=jax.random.key(0),
        delegate=5,
        devices=devices,
        max_steps=8,
    )


def results(devices):
    admm, icgm = lasso(devices, max_steps=12), regression(devices)
    found = admm.x, admm.value, admm.residual, icgm.x, icgm.value, *icgm.ledger
    return np.concatenate([np.ravel(x) for x in found]).tolist()


def collectives_in_the_loop(devices):
    """Returns the kind of each collective in DS-ADMM's steps between two tests."""
    text = jax.jit(lambda: lasso(devices, check_every=10).x).lower().compile().as_text()
    kinds = r"all-[\w-]+|reduce-scatter|collective-[\w-]+|ragged-all-to-all|send|recv"
    found = re.findall(rf'= .*? ({kinds})\(.*op_name="([^"]*)"', text)
    # The stopping test has loops too, in a branch.
    inner = [(kind, place) for kind, place in found if "cond/branch" not in place]
    return [kind for kind, place in inner if place.count("while/body") == 2]
