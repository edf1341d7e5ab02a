"""Text files as people save them, and errors that name the file."""

import codecs
import contextlib
import os
from collections.abc import Iterator

from jaxopt_suite._core import checks

Path = str | os.PathLike[str]
# Stricter than float(), which takes "nan" and "1_0". Match it in either letter case.
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:E[-+]?\d+)?"


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16 with a byte-order mark, or Latin-1, with any line ends."""
    with open(path, "rb") as file:
        data = file.read()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("latin-1")
    if "\0" in text:
        raise ValueError("it is not a text file. Unpack it if it is compressed.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Accepts a path, and puts it before the message of each ValueError."""
    checks.instance("path", path, str | os.PathLike, "a path")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {os.fspath(path)}: {error}") from None
