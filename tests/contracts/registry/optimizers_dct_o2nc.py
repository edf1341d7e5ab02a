import jax
import numpy as np
import optax

from jaxopt_suite import optimizers
from jaxopt_suite._core import checks
from tests.contracts.cases import Function, Transformation

EXEMPT = {
    "optimizers.DemoPayload": "a pair of arrays",
    "optimizers.Layout": "names of subtrees, with no arrays",
    "optimizers.print_layout": "a table from shapes alone",
    "optimizers.demo_payload_bytes": "an integer from shapes alone",
    "optimizers.state_bytes": "an integer from shapes alone",
}


def case(name, factory, *refused, static_args=(), **settings):
    return Transformation(
        name=f"optimizers.{name}",
        factory=factory,
        settings=settings,
        static_args=static_args,
        refused=refused,
    )


def finished(core, learning_rate):
    checks.scalar_or_schedule("learning_rate", learning_rate)
    return optax.chain(core, optax.scale_by_learning_rate(learning_rate))


# The cores take the variants that the complete optimizers' cases leave out.
def trion_core(learning_rate, rank, ns_steps):
    settings = {"method": "fft", "norm": "l2", "layout": "equinox"}
    core = optimizers.scale_by_trion(rank, ns_steps=ns_steps, **settings)
    return finished(core, learning_rate)


def dct_adam_core(learning_rate, rank, update_every):
    settings = {"residual": "fira", "layout": "flax"}
    core = optimizers.scale_by_dct_adam(rank, update_every=update_every, **settings)
    return finished(core, learning_rate)


def demo_core(learning_rate, alpha):
    settings = {"basis": "random", "key": np.uint32([0, 1]), "pad": True}
    core = optimizers.scale_by_demo(3, 5, alpha=alpha, **settings)
    return finished(core, learning_rate)


def o2nc_core(learning_rate, radius, restart_every):
    settings = {"radius": radius, "restart_every": restart_every}
    core = optimizers.scale_by_o2nc(keep_gradient=True, **settings)
    return finished(core, learning_rate)


def round_trip(tree, **settings):
    payload = optimizers.demo_compress(tree, **settings)
    return optimizers.demo_decompress(payload, tree, **settings)


def decompress(values, indices, **settings):
    like = jax.ShapeDtypeStruct((4, 3), values.dtype)
    payload = optimizers.DemoPayload(indices, values)
    return optimizers.demo_decompress(payload, like, **settings)


CASES = [
    case(
        "trion",
        optimizers.trion,
        ("rank", 0),
        ("rank", 1.5),
        ("momentum", 1.5),
        ("adam_learning_rate", -1.0),
        ("scaling", "rms"),
        ("mu_dtype", "int8"),
        static_args=("rank",),
        rank=2,
        momentum=0.5,
        weight_decay=0.1,
    ),
    case(
        "scale_by_trion",
        trion_core,
        ("ns_steps", 0),
        static_args=("rank",),
        rank=0.5,
        ns_steps=3,
    ),
    case(
        "dct_adamw",
        optimizers.dct_adamw,
        ("rank", 0),
        ("b1", 1.5),
        ("eps", -1.0),
        ("weight_decay", np.nan),
        ("error_feedback", True),
        ("method", "svd"),
        static_args=("rank",),
        rank=2,
        b1=0.5,
        error_feedback="int4",
    ),
    case(
        "scale_by_dct_adam",
        dct_adam_core,
        ("update_every", 0),
        static_args=("rank",),
        rank=2,
        update_every=3,
    ),
    case(
        "demo",
        optimizers.demo,
        ("top_k", 0),
        ("chunk_size", 257),
        ("beta", 1.5),
        ("post", "adam"),
        ("key", np.uint32([0, 1])),
        ("layout", "flax"),
        static_args=("top_k", "chunk_size"),
        top_k=3,
        alpha=0.2,
        weight_decay=0.1,
    ),
    case("scale_by_demo", demo_core, ("alpha", 1.5), alpha=0.2),
    case(
        "restarted_sgdm",
        optimizers.restarted_sgdm,
        ("momentum", 1.0),
        ("restart_every", 1),
        momentum=0.5,
        restart_every=3,
        weight_decay=0.1,
    ),
    case("scale_by_o2nc", o2nc_core, ("restart_every", 0), radius=5.0, restart_every=3),
    case(
        "derandomized_o2nc",
        optimizers.derandomized_o2nc,
        ("gamma", 0.0),
        ("radius", 0.0),
        gamma=2.0,
        radius=0.1,
    ),
    Function(
        name="optimizers.demo_compress",
        fn=round_trip,
        data=lambda rng: {"tree": {"w": 3 * rng.normal(size=(6, 5))}},
        static={"top_k": 3, "chunk_size": 5},
        integers=("tree",),
        wrong={"tree": "text", "top_k": 0, "basis": "fft"},
        loss=lambda tree: (tree["w"] ** 2).sum(),
        wrt=("tree",),
        padded=lambda data: {
            "tree": {"w": np.pad(data["tree"]["w"], ((0, 3), (0, 0)))}
        },
    ),
    Function(
        name="optimizers.demo_decompress",
        fn=decompress,
        data=lambda rng: {
            "values": 3 * rng.normal(size=(2, 3)),
            "indices": np.uint16([[0, 5, 11], [5, 1, 2]]),
        },
        static={"top_k": 3},
        integers=("values",),
        wrong={
            "values": np.ones(4),
            "indices": np.ones((2, 3), int),
            "aggregate": "sum",
        },
        loss=np.sum,
        wrt=("values",),
        exempt={"E6": "a payload of zeros is one more worker, which changes the mean"},
    ),
]
