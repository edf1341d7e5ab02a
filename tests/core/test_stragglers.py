"""A large batch gives what each element gives alone, and spares those that are done."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite._core import narrowing_while_loop, rarely, where_needed
from jaxopt_suite._core._stragglers import regrouping_while_loop


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("lockstep", [False, True])
def test_the_last_few_go_on_in_a_narrow_batch(lockstep):
    @jax.jit
    @jax.vmap
    def count(limit):
        def step(x):
            return x + (x < limit if lockstep else 1)

        return narrowing_while_loop(lambda x: x < limit, step, 0, lockstep=lockstep)

    for stragglers in (0, 1, 4, 5):
        limits = np.arange(1024) % 3
        limits[7 : 7 + stragglers] = 50 + np.arange(stragglers)
        np.testing.assert_array_equal(count(limits), limits)
    assert "i32[4]" in str(count.trace(limits).jaxpr)


@pytest.mark.usefixtures("accelerator")
def test_a_branch_reaches_all_that_need_it_and_no_other():
    add = jax.jit(jax.vmap(where_needed(jnp.add), (0, 0, None)))
    for count in (0, 2, 5, 66, 100):
        needed = np.random.default_rng(0).permutation(100) < count
        np.testing.assert_array_equal(
            add(needed, np.arange(100), 1), np.arange(100) + needed
        )


def counted(calls, x):
    """Adds 1, and notes how many elements it saw, by a callback without an effect."""

    def add(x):
        calls.append(x.size)
        return np.asarray(x) + 1

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(add, like, x, vmap_method="expand_dims")


def test_on_a_cpu_a_straggler_holds_up_one_group_and_pays_alone_for_rare_work():
    steps, rare = [], []

    def count(limit):
        def step(carry):
            x, extra = carry
            due = (x < limit) & (x > 40)
            return counted(steps, x), rarely(due, lambda: counted(rare, x), extra)

        return regrouping_while_loop(lambda c: c[0] < limit, step, (jnp.int32(0),) * 2)

    limits = np.arange(3000) % 3
    limits[[7, 2999]] = 50
    found, extra = jax.block_until_ready(jax.jit(jax.vmap(count))(limits))
    np.testing.assert_array_equal(found, limits)
    np.testing.assert_array_equal(extra, 50 * (limits == 50))
    assert sum(steps) < 5 * len(limits)
    assert sum(rare) == 2 * 9
    nested = jax.jit(jax.vmap(jax.vmap(count)))(limits.reshape(2, -1))[0]
    np.testing.assert_array_equal(nested.ravel(), limits)


def test_a_loop_with_a_collective_keeps_its_batch_whole():
    def total(x):
        def step(y):
            return y + jax.lax.psum(x, "batch")

        return regrouping_while_loop(lambda y: y < 1, step, x)

    found = jax.vmap(total, axis_name="batch")(np.full(300, 0.5, np.float32))
    np.testing.assert_array_equal(found, 150.5)
