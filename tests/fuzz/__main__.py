"""Solves random problems with known answers, and counts the wrong ones."""

import argparse
import collections
import itertools
import sys
import time

import jax
import numpy as np

from tests.fuzz.harness import CHANGES, Tally, families


def report(name, dtype, tally):
    shares = " ".join(f"{100 * tally.share([x]):8.1f}" for x in CHANGES)
    counts = f"{len(tally):8} {len(tally.wrong):5} {100 * tally.share():7.2f}"
    print(f"{name:52} {dtype} {counts} {shares}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the families' names")
    parser.add_argument("--count", type=int, default=1000, help="of a family and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "float64"])
    parser.add_argument(
        "--seconds", type=float, help="take families in a random order for this long"
    )
    options = parser.parse_args()
    runs = [
        (family, dtype)
        for family in families()
        for dtype in family.floor
        if any(part in family.name for part in options.only or [""])
        and options.dtype in (None, dtype)
    ]
    if not runs:
        sys.exit(f"No such family among {', '.join(x.name for x in families())}.")
    if options.seconds:
        np.random.default_rng(options.seed).shuffle(runs)
    end = time.monotonic() + (options.seconds or np.inf)
    changes = " ".join(f"{x:>8}" for x in CHANGES)
    print(f"{'':60} {'problems':8} wrong % right {changes}")
    totals, faults = collections.defaultdict(Tally), []
    for family, dtype in itertools.takewhile(lambda _: time.monotonic() < end, runs):
        tally = Tally()
        while not tally or (len(tally) < options.count and time.monotonic() < end):
            tally += family.run(dtype, options.seed, len(tally))
        jax.clear_caches()
        report(family.name, dtype, tally)
        totals[family.name.partition(":")[0], dtype] += tally
        for fault in tally.wrong[:5]:
            print(fault, flush=True)
        if tally.wrong:
            faults.append(f"{family.name}, {dtype}: {len(tally.wrong)} wrong")
        if not tally.reaches(family.floor[dtype]):
            miss = f"{family.name}, {dtype}: under {family.floor[dtype]} right"
            if family.known_miss:
                print(f"{miss}, as expected: {family.known_miss}")
            else:
                faults.append(miss)
    print("\nBy solver")
    for (name, dtype), tally in sorted(totals.items()):
        report(name, dtype, tally)
    sys.exit("\n".join(faults) or None)


main()
