"""Prints the seconds that each import adds to `import jax`, the best of three."""

import subprocess
import sys

CODE = """
import time, jax
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""

for statement in ("import jaxopt_suite", "from jaxopt_suite import dp, optimizers, qp"):
    command = [sys.executable, "-c", CODE.format(statement)]
    seconds = min(float(subprocess.check_output(command)) for _ in range(3))
    print(f"{statement}: {seconds:.4f} s")
