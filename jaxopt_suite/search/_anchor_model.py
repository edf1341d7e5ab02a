"""A fitted SparseEval model, and its file."""

import itertools
import os
import zipfile
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.search._anchor_predictors import HIDDEN, Layers, predict

_FORMAT = 1
_MAX_BYTES = 2**28
_PLAIN = "anchors", "uses_network", "validation_error", "num_models", "swaps"


class AnchorModel(eqx.Module):
    """Estimates a benchmark's score from a few items. `sparse_eval` makes it.

    Attributes:
        anchors: The items to evaluate, as column numbers.
        uses_network: Whether the predictor is the MLP, and not a linear one.
        validation_error: The root mean squared error, by leave-one-out for ridge and on
            the validation rows otherwise. It is optimistic, as those chose the anchors.
        num_models: How many rows of the table were complete, and so were used.
        swaps: For each refinement, the item that left and the one that came; -1 for
            those that were undone, as they validated worse.
    """

    anchors: Array
    uses_network: Array
    validation_error: Array
    num_models: Array
    swaps: Array
    _linear: Layers
    _network: Layers

    def __call__(self, anchor_scores: ArrayLike, *, key: Any = None) -> Array:
        """Maps scores `(..., k)`, in the order of `anchors`, to estimates `(...)`.

        A score that is not between 0 and 1 gives NaN.
        """
        x = checks.real_array("anchor_scores", anchor_scores)
        checks.shape(
            "anchor_scores", x, ..., len(self.anchors), because="to match anchors"
        )
        return _estimate(self, jnp.asarray(x, self.validation_error.dtype))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to exactly this path, as a NumPy .npz file."""
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _PLAIN}
        for depth, (weight, bias) in enumerate(self._linear + self._network):
            arrays |= {f"weight_{depth}": weight, f"bias_{depth}": bias}
        arrays = jax.tree.map(np.asarray, arrays | {"format": _FORMAT})
        with open(path, "wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. Another file, or one above 256 MB, is refused."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
                    raise ValueError("it is above the limit of 256 MB")
            with np.load(path) as stored:
                if stored["format"] != _FORMAT:
                    raise ValueError(
                        f"its format, {stored['format']}, needs a newer release"
                    )
                plain = [jnp.asarray(stored[name]) for name in _PLAIN]
                k = len(plain[0])
                sizes = (k, *HIDDEN, 1) if "weight_1" in stored else ()
                layers = []
                for depth, shape in enumerate([(k, 1), *itertools.pairwise(sizes)]):
                    weight, bias = stored[f"weight_{depth}"], stored[f"bias_{depth}"]
                    if (weight.shape, bias.shape) != (shape, shape[1:]):
                        raise ValueError(f"layer {depth} does not fit {k} anchors")
                    layers.append((jnp.asarray(weight), jnp.asarray(bias)))
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a whole AnchorModel: {error}.") from error
        fields = dict(zip(_PLAIN, plain, strict=True))
        return cls(**fields, _linear=tuple(layers[:1]), _network=tuple(layers[1:]))


@jax.jit
def _estimate(model: AnchorModel, x: Array) -> Array:
    found = jnp.clip(predict(model._linear, x), 0, 1)
    if model._network:
        found = jnp.where(model.uses_network, predict(model._network, x), found)
    valid = ((x >= 0) & (x <= 1)).all(-1) & ~jnp.isnan(model.validation_error)
    return jnp.where(valid, found, jnp.nan)
