"""Which leaves of a model are matrices, which are stacked, and which are embeddings."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import Mask, real_leaves
from jaxopt_suite.optimizers._layers import Layers
from jaxopt_suite.optimizers._matrices import Matrix
from jaxopt_suite.optimizers._sharding import is_variable

# A side this long is taken for a vocabulary.
_VOCABULARY = 32_000
_MOST_VOCABULARIES = 3  # an encoder's, a decoder's and a head
# One this many times as long as the other may be a small vocabulary.
_TALL = 8
# A leaf without two axes this long is too small to be a stack of weight matrices.
_LEAST_SIDE = 4
# The most leaves that an error lists.
_LISTED = 6


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says which parts of a model are stacked layers, and which are embeddings.

    A name is an attribute or a key anywhere on a leaf's path, or several in a row such
    as "decoder.layers". One that is on no path is refused. A model that is a pytree
    needs no `layout` argument if its class has a `parameter_layout` attribute with its
    `Layout`. `print_layout` shows the outcome.

    Attributes:
        axes: "flax" reads a layer's weight as (..., in, out), and a query's, key's or
            value's as (in, heads, size). "equinox" reads (out, in, ...). By default a
            leaf whose name begins with `weight` is Equinox's, and any other is Flax's.
        stacked: The names of subtrees whose leaves have a leading axis of layers, or
            True for all leaves. A name inside another, such as of a layer's experts,
            adds one more axis. Give `()` to say that nothing is stacked.
        embeddings: The names of embeddings and output heads, which get the rule for
            vectors. An unstacked matrix with a side of 32,000 or more needs no name,
            unless it is shaped like an MLP's and the named ones are of other lengths.
        kernels: The names of subtrees that look like further stacks and are none. Only
            a model that is refused for them needs it.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> params = {"embed": jnp.ones((50, 8)), "blocks": jnp.ones((3, 8, 32))}
        >>> layout = optimizers.Layout(stacked="blocks", embeddings="embed")
        >>> state = optimizers.scale_by_dct_adam(2, layout=layout).init(params)
        >>> state.mu["embed"].shape, state.mu["blocks"].shape
        ((50, 8), (3, 32, 2))
    """

    axes: Literal["flax", "equinox"] | None = None
    _: dataclasses.KW_ONLY
    stacked: str | Sequence[str] | Literal[True] | None = None
    embeddings: str | Sequence[str] = ()
    kernels: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.axes is not None:
            checks.choice("axes", self.axes, ("flax", "equinox"))
        for field in ("embeddings", "kernels"):
            object.__setattr__(self, field, _names(field, getattr(self, field)))
        if self.stacked is not None and self.stacked is not True:
            object.__setattr__(self, "stacked", _names("stacked", self.stacked))


LayoutLike = (
    Layout | Literal["flax", "equinox"] | Any | Callable[[optax.Params], Any] | None
)


def _names(argument: str, names: Any) -> tuple[str, ...]:
    names = names if isinstance(names, tuple | list) else [names]
    for name in names:
        checks.instance(argument, name, str, "a name or a tuple of names")
    return tuple(names)


@dataclasses.dataclass
class Leaf:
    """What is known of a leaf. `shape` is None for one that is filtered out."""

    path: tuple[str, ...]
    shape: tuple[int, ...] | None
    axes: str | None = None
    # The lengths of the paths of the stacks that hold it.
    stacks: frozenset[int] = frozenset()
    # Whether somebody said that no other stack holds it.
    settled: bool = False
    embedding: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path) or "params"

    @property
    def depth(self) -> int:
        """The number of leading axes that count layers."""
        return len(self.stacks)

    @property
    def own(self) -> tuple[int, ...]:
        """The shape of one layer."""
        return (self.shape or ())[self.depth :]


def _declares(node: Any) -> bool:
    return hasattr(type(node), "parameter_layout")


def _is_absent(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _walk(tree: Any, root: tuple[str, ...] = ()) -> list[Leaf]:
    """Lists the leaves, with what the models among them declare."""

    def stops(node: Any) -> bool:
        inner_model = node is not tree and _declares(node)
        boxed = is_variable(node) or hasattr(type(node), "unbox")  # by NNX or Linen
        return inner_model or _is_absent(node) or boxed

    found = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=stops):
        text = jax.tree_util.keystr(keys, simple=True, separator=".")
        path = root + _parts(text)
        if _declares(node):
            found += _walk(node, path)
        else:
            shapes = [np.shape(x) for x in jax.tree.leaves(node)] or [None]
            found += [Leaf(path, shape) for shape in shapes]
    if _declares(tree):
        checks.instance("parameter_layout", tree.parameter_layout, Layout, "a Layout")
        _apply(tree.parameter_layout, found, len(root))
        for leaf in found:
            leaf.settled |= not tree.parameter_layout.stacked
    return found


def _parts(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.replace("/", ".").split(".")))


def _named(argument: str, name: str, leaves: list[Leaf], root: int) -> list[Any]:
    """Returns each leaf with the name on its path, and where on it the name ends."""
    parts, found = _parts(name), []
    for leaf in leaves:
        ends = range(root + len(parts), len(leaf.path) + 1)
        ends = [end for end in ends if leaf.path[end - len(parts) : end] == parts]
        found += [(leaf, end) for end in ends[:1] if parts]
    if not found:
        raise ValueError(
            f"{argument} must name parts of the parameters, got {name!r}. The leaves "
            f"are {_listing([leaf.name for leaf in leaves])}."
        )
    return found


def _apply(layout: Layout, leaves: list[Leaf], root: int = 0) -> None:
    """Adds a layout to what is known. The axes that a model declared stay."""
    stacked: Any = layout.stacked
    for leaf in leaves:
        by_name = "equinox" if "".join(leaf.path[-1:]).startswith("weight") else "flax"
        leaf.axes = leaf.axes or layout.axes or by_name
        leaf.settled |= stacked == ()
    if stacked is True:
        inside = [(leaf, root) for leaf in leaves]
    else:
        inside = [
            x for name in stacked or () for x in _named("stacked", name, leaves, root)
        ]
    for leaf, end in inside:
        leaf.stacks = leaf.stacks | {end}
    for name in layout.kernels:
        for leaf, _ in _named("kernels", name, leaves, root):
            leaf.settled = True
    for name in layout.embeddings:
        for leaf, _ in _named("embeddings", name, leaves, root):
            leaf.embedding = True


def _listing(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def is_by_name(layout: LayoutLike) -> bool:
    """Whether a layout is a rule for all leaves, and not the axes of each."""
    return layout is None or isinstance(layout, str | Layout)


def read_leaves(params: Any, layout: LayoutLike = None) -> list[Leaf]:
    """Returns a `Leaf` for each of `jax.tree.leaves(params)`."""
    leaves = _walk(params)
    if layout is not None and is_by_name(layout):
        _apply(layout if isinstance(layout, Layout) else Layout(layout), leaves)  # type: ignore
    present = [leaf for leaf in leaves if leaf.shape is not None]
    for leaf in present:
        if leaf.depth > len(leaf.shape or ()):
            raise ValueError(
                f"stacked must name leaves with an axis of layers, got {leaf.name} of "
                f"shape {leaf.shape}."
            )
    _check_stacks(present)
    return present


def _check_stacks(leaves: list[Leaf]) -> None:
    """Refuses a named stack whose leaves disagree on the number of layers."""
    first: dict[tuple[str, ...], tuple[Leaf, int]] = {}
    for leaf in leaves:
        for end, count in zip(sorted(leaf.stacks), leaf.shape or (), strict=False):
            other, expected = first.setdefault(leaf.path[:end], (leaf, count))
            if end and count != expected:
                raise ValueError(
                    "stacked must name subtrees with one leading axis of layers, got "
                    f"{other.name} {other.shape} and {leaf.name} {leaf.shape}. Name "
                    "each stack apart. For layers along another axis, pass a tree of "
                    "MuonDimensionNumbers as the layout."
                )


def is_layout_entry(x: Any) -> bool:
    """Whether a node is a leaf of a tree of `MuonDimensionNumbers` and None."""
    return x is None or isinstance(x, MuonDimensionNumbers)


def check_layout(layout: LayoutLike) -> None:
    """Refuses what is no layout of any parameters."""
    if isinstance(layout, str):
        checks.choice("layout", layout, ("flax", "equinox"))
    if is_by_name(layout):
        return
    for entry in jax.tree.leaves(layout, is_leaf=is_layout_entry):
        if not (is_layout_entry(entry) or callable(entry)):
            expected = "a Layout, 'flax', 'equinox' or a tree of MuonDimensionNumbers"
            checks.instance("layout", entry, MuonDimensionNumbers, expected)


def _for_each_leaf(name: str, setting: Any, params: Any) -> list[Any]:
    """Spreads a prefix of the parameters' tree, or a function that gives one."""
    # An Equinox module of booleans is callable too, but its leaves are not.
    if callable(setting) and any(map(callable, jax.tree.leaves(setting))):
        setting = setting(params)
    entries, structure = jax.tree.flatten(setting, is_leaf=is_layout_entry)
    try:
        parts = structure.flatten_up_to(params)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must have the structure of the parameters, got {structure}."
        ) from error
    pairs = zip(entries, parts, strict=True)
    return [entry for entry, part in pairs for _ in jax.tree.leaves(part)]


def _given_matrix(shape: tuple[int, ...], numbers: Any) -> Matrix | None:
    """Reads a leaf by its `MuonDimensionNumbers`."""
    ndim = len(shape)
    if numbers is None or ndim < 2:
        return None
    checks.instance("layout", numbers, MuonDimensionNumbers, "MuonDimensionNumbers")
    inputs, outputs = (np.atleast_1d(side).tolist() for side in numbers)
    named = inputs + outputs
    outside = any(not -ndim <= axis < ndim for axis in named)
    if outside or len({axis % ndim for axis in named}) < len(named):
        raise ValueError(
            f"layout must name distinct axes of a leaf that has {ndim}, got {numbers}."
        )
    return Matrix.of(shape, *(sorted(x % ndim for x in xs) for xs in (inputs, outputs)))


def _named_matrix(leaf: Leaf, layers: Layers) -> Matrix | None:
    shape = leaf.shape or ()
    axes = list(range(leaf.depth, len(shape)))
    if leaf.embedding or len(axes) < 2 or layers.is_vector(leaf.path):
        return None
    if leaf.axes is None and len(axes) > 2:
        return None
    if leaf.axes == "equinox":
        return Matrix.of(shape, axes[1:], axes[:1])
    split = layers.flax_inputs(leaf.path, leaf.own)
    return Matrix.of(shape, axes[:split], axes[split:])


def _is_vocabulary(leaf: Leaf, leaves: list[Leaf]) -> bool:
    """Goes by the longest side. Named embeddings tell which lengths those have."""
    side = max(leaf.shape or [0])
    if leaf.depth or side < _VOCABULARY:
        return False
    named = {max(x.shape or [0]) for x in leaves if x.embedding}
    return not named or side in named or side > 2 * _TALL * min(leaf.own)


def _has_two_sides(leaf: Leaf) -> bool:
    """Whether a leaf is large enough to be a stack of weight matrices."""
    return len(leaf.own) >= 3 and sorted(leaf.own)[-2] >= _LEAST_SIDE


def _may_be_stacked(leaf: Leaf, layers: Layers) -> bool:
    """Whether nothing shows that a leaf with over two axes is one layer's kernel."""
    if leaf.settled or not _has_two_sides(leaf):
        return False
    if leaf.axes is None:
        return True
    # A bare array has no layers to name, and is the kernel that it is said to be.
    return bool(leaf.path) and not layers.is_kernel(leaf.path, leaf.own, leaf.axes)


def _shown_stacks(leaves: list[Leaf], layers: Layers) -> set[tuple[str, ...]]:
    """Finds the subtrees whose leaves share a leading axis that no kernel explains."""
    inside = collections.defaultdict(list)
    for leaf in leaves:
        for end in range(len(leaf.path)):
            inside[leaf.path[:end]].append(leaf)

    def is_stack(own: list[Leaf]) -> bool:
        shared = all(len(x.own) > 1 and x.own[0] == own[0].own[0] > 1 for x in own)
        vectors = any(len(x.own) == 2 and x.own[1] > 1 for x in own)
        return shared and (vectors or sum(_may_be_stacked(x, layers) for x in own) > 1)

    return {path for path, own in inside.items() if is_stack(own)}


def _likely_stack(leaf: Leaf, leaves: list[Leaf]) -> str | Literal[True]:
    """Names the largest subtree around a leaf in which all have its leading axis."""
    path = leaf.path
    for end in range(max(leaf.stacks, default=-1) + 1, len(path)):
        inside = (x for x in leaves if x.path[:end] == path[:end])
        if all(x.depth == leaf.depth and x.own[:1] == leaf.own[:1] for x in inside):
            path = path[:end]
            break
    return ".".join(path[path[:1] == ("params",) and len(path) > 1 :]) or True


def _weights(leaves: list[Leaf]) -> int:
    return sum(math.prod(leaf.shape or ()) for leaf in leaves)


def _refuse_many_vocabularies(leaves: list[Leaf], chosen: list[bool]) -> None:
    """An MLP can be as wide as a vocabulary, but a model has few of those."""
    pairs = zip(leaves, chosen, strict=True)
    wide = [x for x, flag in pairs if not flag and not x.embedding and len(x.own) == 2]
    wide = [x for x in wide if max(x.own) <= 2 * _TALL * min(x.own)]
    if len(wide) > _MOST_VOCABULARIES and 2 * _weights(wide) >= _weights(leaves):
        raise ValueError(
            "layout must say which leaves are embeddings, as most weights have a "
            f"side as long as a vocabulary: {_listing([x.name for x in wide])}. Name "
            "them in optimizers.Layout(embeddings=...), or pass low_rank_mask."
        )


def _refuse_ambiguity(leaves: list[Leaf], wanted: list[bool], layers: Layers) -> None:
    def is_shown(leaf: Leaf) -> bool:
        within = any(leaf.path[:end] in stacks for end in range(len(leaf.path)))
        known = leaf.settled or layers.attention_inputs(leaf.path, leaf.own)
        return within and not known and _has_two_sides(leaf)

    def is_sure(leaf: Leaf) -> bool:
        readings = [leaf.axes] if leaf.axes else ["flax", "equinox"]
        kernel = any(layers.is_kernel(leaf.path, leaf.own, x) for x in readings)
        return is_shown(leaf) or not kernel

    stacks = _shown_stacks(leaves, layers)
    counted = [leaf for leaf, flag in zip(leaves, wanted, strict=True) if flag]
    unclear = [x for x in counted if is_shown(x) or _may_be_stacked(x, layers)]
    if any(map(is_sure, unclear)):  # a small vocabulary must not outweigh a sure stack
        tall = (len(x.own) == 2 and max(x.own) >= _TALL * min(x.own) for x in counted)
        counted = [x for x, skip in zip(counted, list(tall), strict=True) if not skip]
    if not unclear or 2 * _weights(unclear) < _weights(counted):
        return
    unclear.sort(key=lambda leaf: -_weights([leaf]))
    names = tuple(dict.fromkeys(_likely_stack(x, leaves) for x in unclear[:_LISTED]))
    guess = names[0] if len(names) == 1 or names[0] is True else names
    axes = f"{unclear[0].axes!r}, " if unclear[0].axes else ""
    advice = (
        f"Add {guess!r} to the Layout's stacked if it has an axis of layers or "
        "experts, and else to its kernels."
        if any(leaf.depth for leaf in leaves)
        else f"Pass layout=optimizers.Layout({axes}stacked={guess!r}) with the "
        "subtrees that have an axis of layers, or with stacked=() if none has."
    )
    raise ValueError(
        "layout must say whether these leaves are stacked layers or kernels, as they "
        f"hold {_weights(unclear) / _weights(counted):.0%} of the weights: "
        f"{_listing([f'{leaf.name} {leaf.shape}' for leaf in unclear])}. {advice}"
    )


def matrices(params: Any, layout: LayoutLike, mask: Mask = None) -> list[Matrix | None]:
    """Returns for each leaf how it folds, or None if it is not treated as a matrix."""
    arrays, structure = real_leaves("params", params)
    chosen = None if mask is None else _for_each_leaf("low_rank_mask", mask, params)
    if chosen is not None:
        chosen = [x is not None and checks.flag("low_rank_mask", x) for x in chosen]
    if is_by_name(layout):
        leaves = read_leaves(structure.unflatten(arrays), layout)
        layers = Layers((leaf.path, leaf.own) for leaf in leaves)
        found = [_named_matrix(leaf, layers) for leaf in leaves]
        if chosen is None:
            chosen = [not _is_vocabulary(x, leaves) for x in leaves]
            _refuse_many_vocabularies(leaves, chosen)
        pairs = zip(leaves, chosen, strict=True)
        wanted = [flag and not x.embedding for x, flag in pairs]
        _refuse_ambiguity(leaves, wanted, layers)
    else:
        numbers = _for_each_leaf("layout", layout, params)
        found = list(map(_given_matrix, (x.shape for x in arrays), numbers))
        if chosen is None:
            chosen = [x is not None and x.folded[-2] < _VOCABULARY for x in found]
    return [x if flag else None for x, flag in zip(found, chosen, strict=True)]
