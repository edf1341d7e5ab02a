"""A large batch in an accelerator's form gives what each element gives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite._core import narrowing_while_loop, where_needed

pytestmark = pytest.mark.usefixtures("accelerator")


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


def test_a_branch_reaches_all_that_need_it_and_no_other():
    add = jax.jit(jax.vmap(where_needed(jnp.add), (0, 0, None)))
    for count in (0, 2, 5, 66, 100):
        needed = np.random.default_rng(0).permutation(100) < count
        np.testing.assert_array_equal(
            add(needed, np.arange(100), 1), np.arange(100) + needed
        )
