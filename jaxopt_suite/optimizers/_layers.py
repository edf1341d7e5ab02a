"""What the leaves around a leaf show of it: a bias, a kernel's sides, or a stack."""

import collections
import math
from collections.abc import Iterable

Path = tuple[str, ...]
Shape = tuple[int, ...]


def _is_fused(shape: Shape) -> bool:
    """Whether a kernel holds a gate and an up projection side by side, or three."""
    return len(shape) == 3 and shape[1] <= 3 and shape[0] >= 64


class Layers:
    """A model's leaves by their layer, without the axes of known stacks."""

    def __init__(self, leaves: Iterable[tuple[Path, Shape]]) -> None:
        self._layers: dict[Path, dict[str, Shape]] = collections.defaultdict(dict)
        for path, shape in leaves:
            self._layers[path[:-1]]["".join(path[-1:])] = shape

    def _bias(self, path: Path) -> Shape | None:
        """Returns the shape of a kernel's bias, by Flax, Equinox or Haiku names."""
        name = {"kernel": "bias", "weight": "bias", "w": "b"}.get("".join(path[-1:]))
        return self._layers[path[:-1]].get(name) if name else None

    def is_vector(self, path: Path) -> bool:
        """Whether a leaf is a bias or a norm's scale, however many axes it has."""
        name, layer = "".join(path[-1:]), self._layers[path[:-1]]
        if name == "b":  # also the name of a low-rank factor
            return len(layer.get("w", ())) > len(layer[name])
        if name == "weight":
            return layer[name] == layer.get("bias")
        return name in ("bias", "scale") or name.endswith("_bias")

    def attention_inputs(self, path: Path, shape: Shape) -> int | None:
        """Returns the number of input axes of a kernel of Flax's attention module."""
        query, out = (
            self._layers[(*path[:-2], name)].get("kernel", ())
            for name in ("query", "out")
        )
        if len(shape) == len(query) == 3 and query[1:] == out[:2] and len(path) > 1:
            return {"query": 1, "key": 1, "value": 1, "out": 2}.get(path[-2])
        return None

    def _shown_inputs(self, path: Path, shape: Shape) -> int | None:
        """A Flax bias has the shape of the outputs, which end its kernel's."""
        bias = self._bias(path)
        if bias and len(bias) < len(shape) and shape[-len(bias) :] == bias:
            return len(shape) - len(bias)
        return self.attention_inputs(path, shape)

    def flax_inputs(self, path: Path, shape: Shape) -> int:
        """Returns the number of leading axes of a Flax kernel that are its inputs."""
        # Neither a window nor a number of heads is as long as a layer is wide.
        splits_heads = shape[0] > shape[1] and shape[0] >= max(shape[1:])
        guess = 1 if splits_heads or _is_fused(shape) else len(shape) - 1
        return self._shown_inputs(path, shape) or guess

    def is_kernel(self, path: Path, shape: Shape, axes: str) -> bool:
        """Whether something shows that a leaf with over two axes is no stack."""
        flax, bias = axes == "flax", self._bias(path) or ()
        if flax and self.attention_inputs(path, shape):
            return True
        if bias[:1] == shape[:1] and math.prod(bias[1:]) > 1:
            return False  # a bias for each layer
        outputs = shape[-1] if flax else shape[0]
        beside = self._layers[path[:-1]].values()
        if any(x[:1] == (outputs,) and math.prod(x) == outputs for x in beside):
            return True
        if not flax:
            return max(shape[2:]) < shape[0]
        first, second, last, window = shape[0], shape[1], shape[-1], len(shape) > 3
        splits_heads = first % max(1, math.prod(shape[-2:])) == 0
        square_window = window and first == second
        # Four stacked layers that widen fourfold have that shape too, but no query.
        shapes = (x for layer in self._layers.values() for x in layer.values())
        joins_heads = not window and first * second == last
        joins_heads = joins_heads and (last, first, second) in shapes
        shown = self._shown_inputs(path, shape) is not None
        return shown or square_window or joins_heads or splits_heads
