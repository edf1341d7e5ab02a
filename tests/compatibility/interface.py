"""The public names and signatures as plain data, and which changes break a use."""

import dataclasses
import enum
import inspect
import json
import pathlib
import typing

from tests.support import public_names

FILE = pathlib.Path(__file__).with_name("interface.json")
_KINDS = inspect.Parameter


def _default(value):
    """A function or an object has no stable text, so only its presence is held."""
    plain = type(None) | bool | int | float | str
    if isinstance(value, tuple) and all(isinstance(x, plain) for x in value):
        return repr(value)
    return repr(value) if isinstance(value, plain) else "..."


def _parameters(fn):
    """Returns the parameters as Python writes them: ["x", "*", "rtol=None"]."""
    found, starred = [], False
    for x in inspect.signature(fn).parameters.values():
        if x.kind == _KINDS.KEYWORD_ONLY and not starred:
            found.append("*")
        starred |= x.kind in (_KINDS.KEYWORD_ONLY, _KINDS.VAR_POSITIONAL)
        stars = {_KINDS.VAR_POSITIONAL: "*", _KINDS.VAR_KEYWORD: "**"}.get(x.kind, "")
        default = "" if x.default is x.empty else f"={_default(x.default)}"
        found.append(stars + x.name + default)
    return [x for x in found if x != "self"]


def _members(cls):
    """Yields the public members that the package itself gives a class."""
    if issubclass(cls, enum.Enum):
        yield from ((x.name, x.value) for x in cls)
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("jaxopt_suite"):
            continue
        for name in (*inspect.get_annotations(base), *vars(base)):
            member = getattr(cls, name, None)
            if (name.startswith("_") and name != "__call__") or type(member) is cls:
                continue
            # Equinox wraps methods, so they are told from fields by their name.
            is_field = (
                dataclasses.is_dataclass(cls) and name in cls.__dataclass_fields__
            )
            is_method = callable(member) and not is_field
            yield name, _parameters(member) if is_method else "attribute"


def current():
    """Returns a list of parameters for each callable, and a mark for each attribute."""
    found = {}
    for name, value in public_names().items():
        if not inspect.isclass(value):
            found[name] = _parameters(value)
            continue
        if issubclass(value, tuple):
            found[f"{name} as a tuple"] = ", ".join(value._fields)
        if not issubclass(value, enum.Enum) and typing.Protocol not in value.__bases__:
            made = value.__new__ if issubclass(value, tuple) else value.__init__
            parameters = [x for x in _parameters(made) if x != "_cls"]
            # A class with private parameters is made by the package alone.
            if not any(x.startswith("_") for x in parameters):
                found[name] = parameters
        found |= {f"{name}.{member}": x for member, x in _members(value)}
    return dict(sorted(found.items()))


def _split(parameters):
    """Returns the names that may go by position, and each name's default or None."""
    pairs = [x.partition("=") for x in parameters]
    stars = [i for i, x in enumerate(parameters) if x.startswith("*")]
    positional = [name for name, _, _ in pairs[: min(stars, default=len(pairs))]]
    return positional, {name: x or None for name, _, x in pairs if name != "*"}


def breaks(old, new):
    """Yields each way in which a use of `old` fails, or changes, with `new`."""
    if new is None:
        yield "it is gone"
    elif not isinstance(old, list) or not isinstance(new, list):
        if old != new:
            yield f"it was {old}, and is {new}"
    else:
        (order, before), (new_order, after) = _split(old), _split(new)
        if new_order[: len(order)] != order:
            yield f"its positional parameters no longer begin with {order}"
        for name, default in before.items():
            if name not in after:
                yield f"{name} is gone"
            elif default is not None and after[name] != default:
                yield f"the default of {name} was {default}, and is {after[name]}"
        for name, default in after.items():
            if name not in before and default is None and not name.startswith("*"):
                yield f"the new {name} has no default"


def recorded():
    return json.loads(FILE.read_text())


def all_breaks(old, new):
    return [f"{k}: {x}" for k, value in old.items() for x in breaks(value, new.get(k))]


def write(interface):
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in interface.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
