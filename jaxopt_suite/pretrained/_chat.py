"""Chat templates, rendered as transformers renders them."""

import datetime
import functools
import json
from typing import Any, NoReturn

from jaxopt_suite._core import import_extra
from jaxopt_suite.pretrained._files import Files


def read_template(files: Files, settings: dict[str, Any]) -> dict[str, str]:
    """Returns the templates by name. The usual one is called "default"."""
    if files.has("chat_template.jinja"):
        return {"default": files.text("chat_template.jinja")}
    given = settings.get("chat_template") or {}
    if isinstance(given, list):
        return {x.get("name"): x.get("template") for x in given}
    return {"default": given} if isinstance(given, str) else given


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"The chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def compiled_template(source: str) -> Any:
    """Returns a template that runs in Jinja's sandbox."""
    sandbox = import_extra("jinja2.sandbox", "pretrained")
    extensions = import_extra("jinja2.ext", "pretrained")

    class Generation(extensions.Extension):
        """Marks the assistant's text in some templates, and changes nothing."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[Generation, extensions.loopcontrols],
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals["raise_exception"] = _refuse
    jinja.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return jinja.from_string(source)
