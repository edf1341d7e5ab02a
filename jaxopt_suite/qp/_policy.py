"""`DeepFlexQP`: recurrent networks that choose the ADMM's parameters."""

import importlib.resources
import math
import os
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import matmul
from jaxopt_suite.qp import _policy_file

# A saved policy depends on these, on `decide` and on the features of `_learned`. To
# change any of them, add a format version and keep the old one working.
FEATURES = 18  # the first is 1, and the second says whether the row is an equality
_SUMMARY_SIZE = 4  # of the memory that sets the relaxation
_LOG_RANGE = 9.0  # of a step size


class Parameters(NamedTuple):
    """What a policy chooses, for the scaled problem."""

    steps: Array  # one step size for each row
    headroom: Array  # a row's penalty, less the size of its multiplier
    relaxation: Array


def _shapes(hidden: int) -> dict[str, tuple[int, int]]:
    return {
        "row_cell": (FEATURES + hidden, 4 * hidden),
        "row_layer": (FEATURES + hidden, hidden),
        "row_output": (FEATURES + hidden, 2),
        "summary_cell": (1 + hidden + _SUMMARY_SIZE, 4 * _SUMMARY_SIZE),
        "summary_output": (1 + _SUMMARY_SIZE, 1),
    }


def _lstm(weights: Array, inputs: Array, memory: Array) -> Array:
    """`memory` stacks the output and the cell."""
    gates = matmul(jnp.concatenate([inputs, memory[0]], -1), weights)
    write, keep, read, news = jnp.split(jnp.tanh(gates), 4, -1)
    cell = (1 + keep) / 2 * memory[1] + (1 + write) / 2 * news
    return jnp.stack([(1 + read) / 2 * jnp.tanh(cell), cell])


class DeepFlexQP(eqx.Module):
    """A learned policy for the parameters of the ADMM. Pass it to `solve_qp`.

    One LSTM runs on each row of the constraints with shared weights, so a policy fits
    problems of any size. From the row's multiplier, slack and residuals it chooses the
    row's step size and penalty. A second LSTM reads the mean of their outputs and
    chooses the relaxation. From "Deep FlexQP: Accelerated Nonlinear Programming via
    Deep Unfolding".

    A new policy is the ADMM with the fixed parameters given here, which apply to the
    equilibrated problem. `train_policy` trains it, and `pretrained` loads a trained
    one. The weights are float32, whatever the problem's dtype.

    Args:
        key: For the first weights.
        hidden_size: The size of each row's memory, at most 256.
        horizon: For how many steps of a solve the policy chooses. The plain ADMM then
            goes on from the best point, so a poor policy costs only time.
        refactor_every: The steps between two choices. Each choice costs a
            factorization.
        step_size: The step size of the inequalities before training.
        equality_step_size: That of the equalities. Both lie in [2e-4, 5e3].
        relaxation: The relaxation before training, in (0, 2).
        headroom: By how much a row's penalty exceeds its multiplier before training.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import qp
        >>> policy = qp.DeepFlexQP.pretrained()
        >>> found = qp.solve_qp(jnp.eye(2), [-3.0, 0.5], lb=-1, ub=1, policy=policy)
        >>> print(found.success, f"{found.x[0]:.2f} {found.x[1]:.2f}")
        True 1.00 -0.50
    """

    _weights: dict[str, Array]
    horizon: int = eqx.field(static=True)
    refactor_every: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: Array,
        hidden_size: int = 16,
        horizon: int = 100,
        refactor_every: int = 1,
        step_size: float = 1.0,
        equality_step_size: float = 100.0,
        relaxation: float = 1.6,
        headroom: float = 10.0,
    ) -> None:
        hidden = checks.count("hidden_size", hidden_size, 1)
        checks.in_range("hidden_size", hidden, 1, _policy_file.MAX_HIDDEN, "[]")
        self.horizon = checks.count("horizon", horizon, 1)
        self.refactor_every = checks.count("refactor_every", refactor_every, 1)
        checks.scalar("step_size", step_size, 2e-4, 5e3, "[]")
        checks.scalar("equality_step_size", equality_step_size, 2e-4, 5e3, "[]")
        checks.scalar("relaxation", relaxation, 0, 2, "()")
        checks.scalar("headroom", headroom, ends="()")

        shapes = _shapes(hidden)
        noise = jax.random.normal(
            checks.key(key), (sum(map(math.prod, shapes.values())),), jnp.float32
        )
        low, high = (
            _LOG_RANGE * math.atanh(math.log(x) / _LOG_RANGE)
            for x in (step_size, equality_step_size)
        )
        weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        weights["row_output"][:2] = [[low, math.log(headroom)], [high - low, 0]]
        weights["summary_output"][0] = math.log(relaxation / (2 - relaxation))
        self._weights, used = {}, 0
        for name, fixed in weights.items():
            spread = 0 if name.endswith("output") else len(fixed) ** -0.5
            drawn = noise[used : used + fixed.size].reshape(fixed.shape)
            self._weights[name], used = spread * drawn + fixed, used + fixed.size

    @property
    def hidden_size(self) -> int:
        """The size of each row's memory."""
        return self._weights["row_layer"].shape[-1]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy as JSON, with a format version. Nothing is rounded."""
        _policy_file.write(
            path,
            _policy_file.Contents(
                self.hidden_size,
                self.horizon,
                self.refactor_every,
                {name: np.asarray(x) for name, x in self._weights.items()},
            ),
            _shapes,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote.

        Raises:
            ValueError: If the file is damaged or has another format or version.
        """
        *_, horizon, refactor_every, weights = _policy_file.read(path, _shapes)
        with jax.ensure_compile_time_eval():
            leaves = {name: jnp.asarray(x) for name, x in weights.items()}
        # As Equinox rebuilds a module: the constructor would draw weights to discard.
        policy = object.__new__(cls)
        vars(policy).update(
            _weights=leaves, horizon=horizon, refactor_every=refactor_every
        )
        return policy

    @classmethod
    def pretrained(cls) -> Self:
        """Returns the general policy that ships with the package.

        It was trained on small random, portfolio, SVM and lasso problems by
        `examples/qp/general_policy.py`.
        """
        resource = importlib.resources.files("jaxopt_suite.qp") / "general_policy.json"
        with importlib.resources.as_file(resource) as path:
            return cls.load(path)


def blank_memory(policy: DeepFlexQP, rows: int) -> tuple[Array, Array]:
    """Returns the memories of the two networks at the start of a solve."""
    return (
        jnp.zeros((2, rows, policy.hidden_size), jnp.float32),
        jnp.zeros((2, _SUMMARY_SIZE), jnp.float32),
    )


def decide(
    policy: DeepFlexQP, features: Array, memory: tuple[Array, Array]
) -> tuple[Parameters, tuple[Array, Array]]:
    """Returns the parameters, in the dtype of the features, and the next memories."""
    weights = {name: x.astype(jnp.float32) for name, x in policy._weights.items()}
    dtype, features = features.dtype, features.astype(jnp.float32)
    of_rows = _lstm(weights["row_cell"], features, memory[0])
    layer = jnp.tanh(matmul(jnp.hstack([features, of_rows[0]]), weights["row_layer"]))
    steps, headroom = matmul(jnp.hstack([features, layer]), weights["row_output"]).T

    one = jnp.ones(1, jnp.float32)
    mean = of_rows[0].sum(0) / max(len(features), 1)
    summary = _lstm(weights["summary_cell"], jnp.hstack([one, mean]), memory[1])
    relaxation = matmul(jnp.hstack([one, summary[0]]), weights["summary_output"])[0]
    chosen = (
        jnp.exp(_LOG_RANGE * jnp.tanh(steps / _LOG_RANGE)),
        jnp.exp(jnp.clip(headroom, -10, 30)),
        2 * jax.nn.sigmoid(relaxation),
    )
    return Parameters(*(x.astype(dtype) for x in chosen)), (of_rows, summary)
