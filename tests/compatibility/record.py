"""Adds what is new to the record: python -m tests.compatibility.record

It never replaces a stored state, and refuses an interface that breaks the recorded one.
"""

import sys

from tests.compatibility import interface, storage
from tests.compatibility.things import FILES, THINGS


def record(thing):
    made = thing.make()
    storage.write(thing.name, made, thing.use(made))
    print("Recorded", thing.name)
    return made


def main():
    current = interface.current()
    if broken := interface.all_breaks(interface.recorded(), current):
        sys.exit("\n".join(["These changes would break users' programs:", *broken]))
    interface.write(current)
    for thing in THINGS:
        if not storage.path_of(thing.name).exists():
            record(thing)
    for file, (_, thing) in FILES.items():
        if not (storage.FOLDER / file).exists():
            record(thing).save(storage.FOLDER / file)


if __name__ == "__main__":
    main()
