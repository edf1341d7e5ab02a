import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite import rl
from tests.contracts.cases import Function

EXEMPT = {
    "io.PreferencePairs": "a result type",
    "io.read_preferences": (
        "JSON Lines declares no size and has no end mark, so a cut between lines "
        "cannot show; tests/io holds it to the other promises"
    ),
    "rl.ActiveDPOState": "a state type",
    "rl.AgentEnvironment": "a record of functions",
    "rl.Environment": "a record of functions",
    "rl.GuidedPolicy": "joins through evaluate_learner and train_gpo",
    "rl.TokenPairs": "a record of arrays",
    "rl.steps_to_tokens": "it has no floats; joins through gvpo_loss",
    "rl.train_active_dpo": "its rounds ask for labels on the host",
}
NO_MASK = {"E6": "it has no weights or masks"}
SGD = optax.sgd(0.1)
ENV = rl.Environment(
    lambda key: 0,
    lambda key, world, action: (world, action[0], True, False),
    lambda key, world: (jnp.ones(1, "f4"), jnp.ones(1, "f4")),
)


def normal(*names, shape=(2, 3), **more):
    return lambda rng: {name: rng.normal(size=shape) for name in names} | more


def keyed(data):
    return lambda rng: data(rng) | {"key": rng.integers(99, size=2, dtype=np.uint32)}


def padded(data):
    """Adds a last column, or for logits a last position, that holds NaN or -100."""

    def pad(name, x):
        if np.ndim(x) < 2:
            return x
        value = {"f": np.nan, "i": -100, "b": False}[x.dtype.kind]
        widths = [(0, 0), (0, 1), (0, 0)][: x.ndim]
        return np.pad(x, widths, constant_values=value)

    return {name: pad(name, x) for name, x in data.items()}


def case(fn, data, wrong, wrt=(), **more):
    more.setdefault("name", f"rl.{fn.__name__}")
    more |= {"padded": padded} if wrt else {"exempt": NO_MASK}
    return Function(
        fn=fn,
        data=data,
        wrong=wrong,
        wrt=wrt,
        loss=lambda result: jax.tree.leaves(result)[0].sum(),
        **{"tolerance": 1e-4} | more,
    )


def text(rng):
    return {
        "logits": rng.normal(size=(2, 3, 4)),
        "labels": rng.integers(4, size=(2, 3)),
    }


def trajectories(*names, **more):
    return lambda rng: normal(*names, **more)(rng) | {"rewards": rng.normal(size=2)}


def roles(rng):
    found = normal("guider", "learner", "behavior", shape=(2, 3, 2), delta=0.2)(rng)
    actions = {"actions": rng.integers(2, size=(2, 3))}
    return found | normal("advantages", **actions, **MASK)(rng)


@functools.cache
def tiny():
    key = np.zeros(2, np.uint32)
    policy = rl.GuidedPolicy(1, 1, 1, continuous=True, depth=0, key=key)
    return eqx.partition(jax.device_get(policy), eqx.is_inexact_array)


def weights(rng):
    return {"policy": jax.tree.map(lambda x: rng.normal(size=x.shape), tiny()[0])}


def whole(policy):
    return policy if isinstance(policy, str) else eqx.combine(policy, tiny()[1])


def train_gpo(policy, **settings):
    sizes = {"num_envs": 2, "unroll_length": 1, "num_epochs": 1, "num_minibatches": 1}
    return rl.train_gpo(ENV, whole(policy), SGD, **sizes | settings)[1]["loss"]


def evaluate_learner(policy, **settings):
    return rl.evaluate_learner(ENV, whole(policy), **settings)


def active_dpo_select(features, batch_size=2):
    state = rl.ActiveDPOState(np.eye(3, dtype=np.float32))
    return rl.active_dpo_select(state, features, batch_size)


MASK = {"mask": np.ones((2, 3), bool)}
FAILED = {"failed": np.eye(2, 3, dtype=bool)}
PAIRS = "chosen", "rejected", "ref_chosen", "ref_rejected"
TABLE = "ref_logits", "old_logits", "advantages"
SHORT = np.ones(5)
BANDIT = {
    "sample_fn": lambda params, key: np.array([[0, 1]]),
    "log_prob_fn": lambda params, arms: params[arms],
    "reward_fn": lambda arms: arms,
    "optimizer": SGD,
    "num_steps": 1,
}
AGENT = {
    "env": rl.AgentEnvironment(
        lambda key: 0, lambda key, state, x: (state, x == 1, True), lambda state: 1.0
    ),
    "sample_fn": lambda params, key, state: 1,
    "log_prob_fn": lambda params, state, action: params[action],
    "optimizer": SGD,
    **{"num_updates": 1, "max_steps": 1, "num_tasks": 1, "group_size": 2},
}
TOKENS = np.array([[[0, 1], [0, 2]]])
BIGRAMS = {
    "pairs": rl.TokenPairs(TOKENS, TOKENS >= 0, TOKENS > 0),
    "logits_fn": lambda logits, tokens: jnp.broadcast_to(logits, (2, len(logits))),
    "optimizer": SGD,
}
CASES = [
    case(rl.token_log_probs, text, {"labels": SHORT, "mask": SHORT}, ("logits",)),
    case(rl.sequence_log_probs, text, {"logits": SHORT, "average": 1}, ("logits",)),
    case(rl.group_advantages, normal("rewards"), {"scale": "std", "rewards": 1.0}),
    case(
        rl.gae,
        normal("rewards", "values", "next_values", discount=0.9),
        {"values": SHORT, "terminated": SHORT, "discount": 1.5},
        integers=("rewards",),
    ),
    case(
        rl.clipped_policy_loss,
        normal("logp", "logp_old", "advantages", clip_low=0.2, **MASK),
        {"logp_old": SHORT, "reduction": "sum", "clip_low": 2.0, "kl_weight": 1.0},
        ("logp",),
    ),
    case(rl.dpo_loss, normal(*PAIRS, beta=0.1), {"rejected": SHORT, "beta": 0.0}),
    case(rl.simpo_loss, normal(*PAIRS[:2], margin=0.5), {"margin": SHORT}),
    case(
        rl.uni_dpo_loss,
        normal(*PAIRS, "score_chosen", "score_rejected", gamma=3.0, tau_good=0.1),
        {"score_rejected": None, "gamma": -1.0, "ref_chosen": SHORT},
        integers=("score_chosen", "score_rejected"),
    ),
    case(
        rl.gradient_features,
        keyed(lambda rng: {"params": rng.normal(size=3)} | normal("answers")(rng)),
        {"dim": 0, "answers": 1.0, "log_prob_fn": lambda w, x: w * x, "key": 0},
        static={"log_prob_fn": lambda w, x: (w @ x) ** 2, "dim": 2},
    ),
    case(
        rl.active_dpo_init,
        normal("features", ridge=1.0),
        {"features": SHORT, "ridge": 0.0},
        static={"dim": 3},
    ),
    case(active_dpo_select, normal("features"), {"features": SHORT, "batch_size": 0}),
    case(rl.dual_kl_objective, normal("logits", *TABLE, alpha=0.3), {"alpha": 1.5}),
    case(rl.dual_kl_optimal_policy, normal(*TABLE, beta=0.7), {"beta": 0.0}),
    case(
        rl.dar_loss,
        normal("logp", "logp_ref", "logp_old", "advantages", beta=2.0, **MASK),
        {"advantages": SHORT, "max_weight": 0.0, "normalize_weights": "yes"},
        ("logp",),
    ),
    case(
        rl.train_dar,
        keyed(normal("params", shape=2, alpha=0.1)),
        {"optimizer": "adam", "num_steps": 0, "reward_fn": lambda arms: arms[0]},
        static=BANDIT,
    ),
    case(
        rl.train_dpo,
        keyed(normal("model", shape=3, beta=0.1)),
        {"pairs": TOKENS, "method": "ipo", "beta": 0.0, "eta": 1.0, "logits_fn": None},
        static=BIGRAMS,
    ),
    case(
        rl.train_gvpo,
        keyed(normal("params", shape=2, penalty=0.2)),
        {"env": ENV, "group_size": 1, "num_minibatches": 2, "dual_clip": 1.0},
        static=AGENT,
    ),
    case(
        rl.gvpo_advantages,
        trajectories(failed=np.eye(2, 3, dtype=bool), penalty=0.2),
        {"failed": SHORT, "shaping": "grpo", "penalty": -1.0},
    ),
    case(
        rl.gvpo_loss,
        trajectories("logp", "logp_old", **FAILED, **MASK),
        {"rewards": SHORT, "failed": SHORT},
        ("logp",),
    ),
    case(
        rl.grpo_loss,
        trajectories("logp", "logp_old", **MASK),
        {"rewards": SHORT},
        ("logp",),
    ),
    case(
        rl.gpo_loss,
        roles,
        {"learner": SHORT, "actions": SHORT, "method": "ppo", "kl_weight": 1.0},
        ("guider", "learner"),
    ),
    case(rl.update_kl_weight, normal("kl_weight", "imitation_kl"), {"kl_target": 0.0}),
    case(
        evaluate_learner,
        keyed(weights),
        {"policy": "mlp", "max_steps": 0},
        static={"num_episodes": 2},
    ),
    case(
        train_gpo,
        keyed(lambda rng: weights(rng) | {"discount": 0.9}),
        {"num_minibatches": 3, "method": "ppo", "discount": 2.0},
        static={"num_updates": 1},
        sensitive=("policy", "discount"),
    ),
]
