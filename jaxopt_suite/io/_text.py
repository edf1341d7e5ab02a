"""Text files as people save them, and errors that name the file."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterator

from jaxopt_suite._core import checks

Path = str | os.PathLike[str]
# Stricter than float(), which takes "nan" and "1_0". Match it in either letter case.
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:E[-+]?\d+)?"
# What Python's "surrogateescape" makes of a byte that it cannot decode.
_STRAY = re.compile("[\udc80-\udcff]")


def read_text(path: Path, encoding: str, comment: str | None = None) -> str:
    """Reads text, with or without a byte-order mark, and with any line ends.

    A byte that does not fit the encoding is an error, unless the pattern `comment`
    matches the start of its line, up to it.
    """
    checks.instance("encoding", encoding, str, 'a name such as "cp1252"')
    text = pathlib.Path(path).read_text(encoding, "surrogateescape")
    text = text.removeprefix("\ufeff")
    for number, line in enumerate(text.split("\n"), 1):
        stray = _STRAY.search(line)
        if stray and not (comment and re.match(comment, line[: stray.start()])):
            raise ValueError(
                f"line {number} is not {encoding}: it has the byte "
                f"{ord(stray[0]) & 0xFF:#x} at column {stray.end()}. Save the file as "
                'UTF-8, or pass its encoding, such as encoding="cp1252".'
            )
    return text


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Accepts a path, and puts it before the message of each ValueError."""
    checks.instance("path", path, str | os.PathLike, "a path")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {os.fspath(path)}: {error}") from None
