"""Runs the files bench_<name>.py: all, or those whose name starts with an argument."""

import importlib
import pathlib
import sys

import jaxopt_suite


def main() -> int:
    files = sorted(pathlib.Path(__file__).parent.glob("bench_*.py"))
    known = [file.stem.removeprefix("bench_") for file in files]
    names = [name for name in known if name.startswith(tuple(sys.argv[1:]) or "")]
    if not names:
        sys.exit(f"No such benchmark. There are: {', '.join(known)}.")
    jaxopt_suite.show_config()
    figures = []
    for name in names:
        figures += importlib.import_module(f"benchmarks.bench_{name}").run()
    print("\nFigures", *figures, sep="\n  ")
    return int(not all(figure.met or figure.known_miss for figure in figures))


sys.exit(main())
