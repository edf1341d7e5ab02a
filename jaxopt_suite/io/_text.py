"""Text files as people save them, and errors that name the file."""

import contextlib
import os
import pathlib
from collections.abc import Iterator

from jaxopt_suite._core import checks

Path = str | os.PathLike[str]
# Stricter than float(), which takes "nan" and "1_0". Match it in either letter case.
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:E[-+]?\d+)?"


def read_text(path: Path) -> str:
    """Reads UTF-8, with or without a byte-order mark, and with any line ends."""
    checks.instance("path", path, str | os.PathLike, "a path")
    return pathlib.Path(path).read_text("utf-8-sig")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Accepts a path, and puts it before the message of each ValueError."""
    checks.instance("path", path, str | os.PathLike, "a path")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {os.fspath(path)}: {error}") from None
