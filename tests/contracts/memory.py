"""Row E8's kind of entry, and the largest array of a traced program."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from tests.contracts.cases import Transformation, registry

# A long axis. It is above the limit on a square matrix's side.
N = 300_000
# A long axis of data that have two of them.
M = 2**11
# The largest array may be this many times the job: probes, restarts, a factor's fill.
SLACK = 32


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(*shape):
    return array(*shape, dtype=np.int32)


KEY = array(2, dtype=np.uint32)


@dataclasses.dataclass(eq=False, kw_only=True)
class Large:
    """A call at a large size. The job's size is that of its largest argument."""

    # The public name, and after a colon a label for the variant.
    name: str
    # Called with `data` as keyword arguments, which are shapes and Python numbers.
    fn: Callable
    data: dict
    # The entries that the job needs, if that is more than an argument has, and why.
    needs: tuple[int, str] | None = None
    # For a method that must refuse this size, the way out that its error names.
    instead: str | None = None
    # How `grown` lengthened the axes, if that alone made the data.
    sizes: dict = dataclasses.field(default_factory=dict)

    def trace(self):
        return jax.make_jaxpr(lambda data: self.fn(**data))(self.data)

    @property
    def job(self):
        sizes = [math.prod(getattr(x, "shape", ())) for x in jax.tree.leaves(self.data)]
        return self.needs[0] if self.needs else max(sizes)


@functools.cache
def cases():
    return {case.name: case for module in registry() for case in module.CASES}


def grown(name, sizes, *, label="", data=None, static=None, **fields):
    """Returns a registered case whose axes are lengthened, as by `{3: N}`."""
    case = cases()[name]

    def lengthen(x):
        if not hasattr(x, "shape"):
            return x
        shape = x.shape if x.dtype == np.uint32 else [sizes.get(k, k) for k in x.shape]
        return array(*shape, dtype=jax.dtypes.canonicalize_dtype(x.dtype))

    return Large(
        name=f"{name}:{label}" if label else name,
        fn=lambda **data: case(data, **(static or {})),
        data=jax.tree.map(lengthen, case.sample(0)) | (data or {}),
        sizes={} if data else sizes,
        **fields,
    )


def with_gradient(entry, **fields):
    """Returns an entry for the gradient of a `grown` case's loss."""
    name = entry.name.partition(":")[0]
    case = cases().get(entry.name) or cases()[name]

    def gradient(**data):
        moving = {name: data[name] for name in case.wrt}
        return jax.grad(lambda x: case.loss(entry.fn(**data | x)))(moving)

    return dataclasses.replace(entry, name=f"{name}:gradient", fn=gradient, **fields)


def one_update(case: Transformation, *, label="", settings=None, **fields):
    """Returns `init` and `update` on a tall matrix and a long vector."""

    def update(params, grads):
        optimizer = case.make(**(settings or {}))
        extra_args = case.extra_args(grads, params)
        return optimizer.update(grads, optimizer.init(params), params, **extra_args)

    params = {"embedding": array(N, 8), "bias": array(N)}
    return Large(
        name=f"{case.name}:{label}" if label else case.name,
        fn=update,
        data={"params": params, "grads": params},
        **fields,
    )


def largest_array(traced):
    """Returns the size and a description of a program's largest array or constant."""
    largest, seen, waiting = (0, "nothing"), set(), [traced.jaxpr]
    while waiting:
        jaxpr = waiting.pop()
        if id(jaxpr) in seen:
            continue
        seen.add(id(jaxpr))
        arrays = [(x, "a constant") for x in (*jaxpr.constvars, *jaxpr.outvars)]
        for equation in jaxpr.eqns:
            variables = *equation.invars, *equation.outvars
            arrays += [(x, equation.primitive.name) for x in variables]
            waiting += _programs(tuple(equation.params.values()))
        for variable, place in arrays:
            shape = getattr(variable.aval, "shape", ())
            if math.prod(shape) > largest[0]:
                largest = math.prod(shape), f"{shape} at {place}"
    return largest


def _programs(value):
    if isinstance(value, tuple | list):
        return [program for x in value for program in _programs(x)]
    value = getattr(value, "jaxpr", value)
    return [value] if hasattr(value, "eqns") else []
