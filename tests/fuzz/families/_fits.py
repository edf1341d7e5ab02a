"""What the families of the second-order solvers share."""

import jax

from jaxopt_suite import Status
from tests.fuzz.harness import Family


def family_of_fits(name, draw, fit, judge_solved, floor, *, contract, batched):
    """Differentiates `fit(data, y)` along `data["dy"]`, and judges what is `SOLVED`.

    `judge_solved` takes the data in float64, x and its derivative. Few families are
    `batched`, as `vmap` takes longer to compile.
    """

    def solve(data):
        def minimiser(y):
            found = fit(data, y)
            return found.x, found.status

        return jax.jvp(minimiser, (data["y"],), (data["dy"],), has_aux=True)

    def judge(data, _, found):
        x, dx, status = found
        if status != Status.SOLVED:
            assert status in (Status.STALLED, Status.MAX_STEPS), Status(status).name
            return False
        return judge_solved({k: v.astype(float) for k, v in data.items()}, x, dx)

    return Family(
        name=name,
        draw=draw,
        solve=jax.jit(solve),
        judge=judge,
        floor=dict(zip(("float32", "float64"), floor, strict=True)),
        contract=contract,
        batch=24 if batched else None,
    )
