"""The public names and signatures as plain data, and which changes break a use."""

import dataclasses
import enum
import inspect
import json
import pathlib
import re
import typing

from tests.support import ROOT, public_names

FILE = pathlib.Path(__file__).with_name("interface.json")
_KINDS = inspect.Parameter
_MANUAL = "".join(
    x.read_text() for x in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
)


def _default(value):
    """A string or a flag selects a behaviour. Any other default may be tuned."""
    return repr(value) if isinstance(value, bool | str) else "..."


def _parameters(fn):
    """Returns the parameters as Python writes them: ["x", "/", "*", "rtol=..."]."""
    found, starred = [], False
    parameters = inspect.signature(fn).parameters.values()
    for x in parameters:
        if x.kind == _KINDS.KEYWORD_ONLY and not starred:
            found.append("*")
        starred |= x.kind in (_KINDS.KEYWORD_ONLY, _KINDS.VAR_POSITIONAL)
        stars = {_KINDS.VAR_POSITIONAL: "*", _KINDS.VAR_KEYWORD: "**"}.get(x.kind, "")
        default = "" if x.default is x.empty else f"={_default(x.default)}"
        found.append(stars + x.name + default)
    if count := sum(x.kind == _KINDS.POSITIONAL_ONLY for x in parameters):
        found.insert(count, "/")
    return [x for x in found if x != "self"]


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [x for part in typing.get_args(annotation) for x in _literals(part)]


def _options(name, fn, text):
    """Marks each string that a parameter's type, or else its docstring, offers."""
    found = {}
    for x in inspect.signature(fn).parameters.values():
        options = _literals(x.annotation)
        entry = re.search(rf"^    {x.name}: .*(\n     .*)*", text or "", re.MULTILINE)
        if not options and entry and isinstance(x.default, str):
            options = re.findall(r'"(\w+)"', entry[0])
        found |= {f"{name}({x.name}={option!r})": "option" for option in options}
    return found


def _is_documented(cls, member):
    texts = [
        inspect.getdoc(base) or ""
        for base in cls.__mro__
        if base.__module__.startswith("jaxopt_suite")
    ]
    texts += re.findall(rf"\.{cls.__name__}\n +:members:.*", _MANUAL)
    named = re.search(rf"\b{member}\b", " ".join(texts))
    return (
        member == "__call__" or named or re.search(rf"\.{member}\b|`{member}`", _MANUAL)
    )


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
    """Returns the parameters of each callable, and a mark for each attribute or option.

    Members that no docstring or page names are left out, as they may go.
    """
    found = {}
    for name, value in public_names().items():
        if not inspect.isclass(value):
            found[name] = _parameters(value)
            found |= _options(name, value, inspect.getdoc(value))
            continue
        if issubclass(value, tuple):
            found[f"{name} as a tuple"] = ", ".join(value._fields)
        if not issubclass(value, enum.Enum) and typing.Protocol not in value.__bases__:
            made = value.__new__ if issubclass(value, tuple) else value.__init__
            parameters = [x for x in _parameters(made) if x != "_cls"]
            # A class with private parameters is made by the package alone.
            if not any(x.startswith("_") for x in parameters):
                found[name] = parameters
                found |= _options(name, made, inspect.getdoc(value))
        for member, x in _members(value):
            if _is_documented(value, member):
                found[f"{name}.{member}"] = x
    return dict(sorted(found.items()))


def _split(parameters):
    """Returns the names that may go by position, and each name's default or None."""
    parameters = [x for x in parameters if x != "/"]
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
        if "/" in new and new.index("/") > (old.index("/") if "/" in old else 0):
            yield "a parameter has become positional-only"
        for name, default in before.items():
            if name not in after:
                yield f"{name} is gone"
            elif default is not None and (
                after[name] is None or "..." != default != after[name]
            ):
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
