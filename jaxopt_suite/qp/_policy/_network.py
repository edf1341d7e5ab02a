"""`DeepFlexQP`: networks that choose the ADMM's parameters, and its file."""

import importlib.resources
import json
import math
import os
import pathlib
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import matmul

# A saved policy depends on these, on `_decide` and on the features of `_method`. To
# change any of them, add a format version and keep the old one working.
FEATURES = 18  # the first is 1, and the second says whether the row is an equality
_SUMMARY_SIZE = 4  # of the memory that sets the relaxation
_LOG_RANGE = 9.0  # of a step size

_FORMAT, _VERSION = "jaxopt_suite.deep_flexqp", 1
_MAX_BYTES = 2**24
_LIMITS = {"hidden_size": 256, "horizon": 2**30, "refactor_every": 2**30}


class Memory(NamedTuple):
    """The outputs and the cells of the two LSTMs."""

    rows: tuple[Array, Array]
    summary: tuple[Array, Array]


def _shapes(hidden: int) -> dict[str, tuple[int, int]]:
    return {
        "row_cell": (FEATURES + hidden, 4 * hidden),
        "row_layer": (FEATURES + hidden, hidden),
        "row_output": (FEATURES + hidden, 2),
        "summary_cell": (1 + hidden + _SUMMARY_SIZE, 4 * _SUMMARY_SIZE),
        "summary_output": (1 + _SUMMARY_SIZE, 1),
    }


def _lstm(
    weights: Array, inputs: Array, output: Array, cell: Array
) -> tuple[Array, Array]:
    gates = matmul(jnp.concatenate([inputs, output], -1), weights)
    write, keep, read, candidate = jnp.split(jnp.tanh(gates), 4, -1)
    cell = (1 + keep) / 2 * cell + (1 + write) / 2 * candidate
    return (1 + read) / 2 * jnp.tanh(cell), cell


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
        checks.in_range("hidden_size", hidden, 1, _LIMITS["hidden_size"], "[]")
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
        sizes = {name: getattr(self, name) for name in _LIMITS}
        header = json.dumps({"format": _FORMAT, "version": _VERSION} | sizes)
        blocks = []
        for name, shape in _shapes(self.hidden_size).items():
            matrix = _matrix(name, self._weights[name].tolist(), shape)
            # A float32 prints as the shortest text that reads back the same.
            rows = ",\n".join(f"[{','.join(map(str, row))}]" for row in matrix)
            blocks.append(f'"{name}": [\n{rows}]')
        weights = ",\n".join(blocks)
        text = f'{header[:-1]}, "weights": {{\n{weights}}}}}\n'
        pathlib.Path(path).write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote.

        Raises:
            ValueError: If the file is damaged or has another format or version.
        """
        with pathlib.Path(path).open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        # As Equinox rebuilds a module: the constructor would draw weights to discard.
        policy = object.__new__(cls)
        try:
            with jax.ensure_compile_time_eval():
                vars(policy).update(_parse(raw))
        except ValueError as error:
            raise ValueError(f"Cannot read the policy {path}: {error}") from None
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

    def _blank_memory(self, rows: int) -> Memory:
        """Returns that at the start of a solve."""
        of_rows = jnp.zeros((rows, self.hidden_size), jnp.float32)
        summary = jnp.zeros(_SUMMARY_SIZE, jnp.float32)
        return Memory((of_rows, of_rows), (summary, summary))

    def _decide(self, features: Array, memory: Memory) -> tuple[list[Array], Memory]:
        """Returns rho, the headroom and alpha in the given dtype, and the memory."""
        weights = {name: x.astype(jnp.float32) for name, x in self._weights.items()}
        dtype, features = features.dtype, features.astype(jnp.float32)
        output, _ = of_rows = _lstm(weights["row_cell"], features, *memory.rows)
        layer = jnp.tanh(matmul(jnp.hstack([features, output]), weights["row_layer"]))
        rho, headroom = matmul(jnp.hstack([features, layer]), weights["row_output"]).T

        one = jnp.ones(1, jnp.float32)
        mean = jnp.hstack([one, output.sum(0) / max(len(features), 1)])
        output, _ = summary = _lstm(weights["summary_cell"], mean, *memory.summary)
        (alpha,) = matmul(jnp.hstack([one, output]), weights["summary_output"])
        chosen = (
            jnp.exp(_LOG_RANGE * jnp.tanh(rho / _LOG_RANGE)),
            jnp.exp(jnp.clip(headroom, -10, 30)),
            2 * jax.nn.sigmoid(alpha),
        )
        return [x.astype(dtype) for x in chosen], Memory(of_rows, summary)


def _parse(raw: bytes) -> dict[str, Any]:
    """Returns a policy's fields from its JSON, which has each matrix row by row."""
    if len(raw) > _MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {_MAX_BYTES} bytes.")
    try:
        found = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is cut short, or not the JSON that DeepFlexQP.save writes ({error})."
        ) from None
    label = found.get("format") if isinstance(found, dict) else None
    if label != _FORMAT:
        raise ValueError(f"its format must be {_FORMAT!r}, got {label!r:.60}.")
    if found.get("version") != _VERSION:
        raise ValueError(
            f"this release reads version {_VERSION} of the format, got version "
            f"{found.get('version')!r:.20}. A later one needs a newer jaxopt_suite."
        )
    for name, limit in _LIMITS.items():
        size = found.get(name)
        if type(size) is not int or not 1 <= size <= limit:
            raise ValueError(
                f"{name} must be an integer from 1 to the limit of {limit}, got "
                f"{size!r:.20}."
            )
    shapes, weights = _shapes(found["hidden_size"]), found.get("weights")
    if not isinstance(weights, dict) or set(weights) != set(shapes):
        names = list(weights) if isinstance(weights, dict) else weights
        raise ValueError(f"weights must hold {list(shapes)}, got {names!r:.100}.")
    weights = {k: jnp.asarray(_matrix(k, weights[k], shapes[k])) for k in shapes}
    return {"_weights": weights} | {k: found[k] for k in ("horizon", "refactor_every")}


def _matrix(name: str, rows: Any, shape: tuple[int, int]) -> np.ndarray:
    fits = isinstance(rows, list) and len(rows) == shape[0]
    if not (fits and all(isinstance(x, list) and len(x) == shape[1] for x in rows)):
        raise ValueError(f"{name} must have shape {shape}, got another.")
    for entry in (x for row in rows for x in row):
        if type(entry) not in (int, float) or not abs(entry) <= 3.4e38:
            raise ValueError(f"{name} must hold finite numbers, got {entry!r:.20}.")
    return np.array(rows, np.float32)
