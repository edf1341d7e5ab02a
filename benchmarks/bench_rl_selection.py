"""ActiveDPO's selection beside solving afresh, and the memory of log-probabilities."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.harness import Figure, timed
from jaxopt_suite import rl

SIZE, DIM, PICKS = 50_000, 1024, 100
# Every fresh pick costs the same, so a few are timed and stand for all.
FRESH_PICKS = 3


@jax.jit
def fresh_pick(design: Array, rows: Array, taken: Array) -> tuple[Array, Array, Array]:
    factor = jnp.linalg.cholesky(design)
    root = jax.scipy.linalg.solve_triangular(factor, jnp.eye(DIM), lower=True)
    index = jnp.where(taken, -1, ((rows @ root.T) ** 2).sum(1)).argmax()
    return (
        design + jnp.outer(rows[index], rows[index]),
        taken.at[index].set(True),
        index,
    )


def run() -> Iterator[Figure]:
    for dtype in (jnp.float32, jnp.bfloat16):
        logits = jax.ShapeDtypeStruct((8, 257, 50_000), dtype)
        labels = jax.ShapeDtypeStruct(logits.shape[:2], jnp.int32)
        used = jax.jit(rl.sequence_log_probs).lower(logits, labels).compile()
        memory = used.memory_analysis()
        assert memory is not None
        share = memory.temp_size_in_bytes / (logits.size * logits.dtype.itemsize)
        label = f"rl: scratch memory over the size of {logits.dtype} logits"
        yield Figure(label, share, at_most=0.25)

    rows = np.random.default_rng(0).standard_normal((SIZE, DIM), np.float32) / DIM**0.5
    rows, state = jnp.asarray(rows), rl.active_dpo_init(DIM)
    select = jax.jit(lambda state, rows: rl.active_dpo_select(state, rows, PICKS))
    select = select.lower(state, rows).compile()
    memory = select.memory_analysis()
    assert memory is not None
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes
    total += memory.temp_size_in_bytes
    yield Figure("rl: GB to pick 100 of 50,000, input included", total / 1e9, at_most=1)

    ours, fresh, carry = [], [], (state.design, jnp.zeros(SIZE, bool))
    pick = fresh_pick.lower(carry[0], rows, carry[1]).compile()
    for i in range(FRESH_PICKS):
        seconds, (indices, _, _) = timed(lambda: select(state, rows))
        ours.append(seconds)
        seconds, (*carry, index) = timed(lambda x=carry: pick(x[0], rows, x[1]))
        fresh.append(seconds)
        assert index == indices[i]
    print(f"\n{PICKS} picks take {min(ours):.2f} s, and a fresh one {min(fresh):.2f} s")
    ratio = PICKS * min(fresh) / min(ours)
    yield Figure("rl: time of solving afresh over selection's", ratio, at_least=20)
