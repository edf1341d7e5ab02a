"""Row E8, from shapes alone: nothing is compiled, and no large array is made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import solvers
from jaxopt_suite._core import checks
from tests.contracts.large_calls import ENTRIES, FIXED_SIZE
from tests.contracts.memory import SLACK, N, array, cases, largest_array
from tests.support import ROOT, public_names


def entries(refused):
    chosen = [x for x in ENTRIES if (x.instead is not None) == refused]
    return pytest.mark.parametrize("entry", chosen, ids=lambda x: x.name)


@entries(refused=False)
def test_e8_no_array_is_much_larger_than_the_job(entry):
    size, description = largest_array(entry.trace())
    assert size <= SLACK * entry.job, description
    # Shows that the entry is large enough to tell, and that its bound is no loose one.
    assert entry.job > 100 * SLACK
    assert entry.needs is None or size * SLACK >= entry.job


@entries(refused=True)
def test_e8_a_huge_dense_matrix_is_refused_with_its_size_and_a_way_out(entry):
    with pytest.raises(
        ValueError, match=r"dense matrix of [\d,]{7,} x [\d,]{7}"
    ) as error:
        entry.trace()
    assert entry.instead in str(error.value)


def test_every_registered_name_has_an_entry_or_a_reason():
    registered = {name.partition(":")[0] for name in cases()} - {"_core.solve"}
    covered = {entry.name.partition(":")[0] for entry in ENTRIES}
    assert not covered & set(FIXED_SIZE)
    assert registered <= covered | set(FIXED_SIZE) <= set(public_names())


def test_the_limit_is_the_one_in_the_manual():
    assert "262,144 x 262,144" in (ROOT / "docs/limits.md").read_text()
    checks.dense_size("It", 262_144, 262_144, "")
    with pytest.raises(ValueError, match="262,145 x 262,144"):
        checks.dense_size("It", 262_145, 262_144, "")


def _fit(targets):
    def f(x):
        return ((x - targets) ** 2).sum()

    return solvers.primal_dual_descent(f, jnp.zeros(N), radius=1.0)


def test_the_gradient_of_a_huge_problems_value_needs_no_dense_matrix():
    gradient = jax.grad(lambda targets: _fit(targets).value)
    traced = jax.jit(jax.vmap(gradient)).trace(array(2, N))
    assert largest_array(traced.jaxpr)[0] <= SLACK * N
    traced.lower()


def test_forward_mode_refuses_a_huge_solve_only_if_it_is_used():
    def tangent(targets, field):
        return jax.jvp(lambda x: getattr(_fit(x), field), [targets], [targets])[1]

    compiled = jax.jit(tangent, static_argnums=1)
    compiled.lower(array(N), "value")
    with pytest.raises(ValueError, match=r"300,000 x 300,000.*linear_solver"):
        compiled.lower(array(N), "x")


def _square(x):
    return jnp.outer(x, x).sum(0)


HIDDEN = {
    "jit": jax.jit(_square),
    "cond": lambda x: jax.lax.cond(x[0] > 0, jnp.sin, _square, x),
    "while": lambda x: jax.lax.while_loop(lambda x: x[0] > 0, _square, x),
    "scan": lambda x: jax.lax.map(jax.checkpoint(_square), x[None]),
    "solve": lambda x: jax.lax.custom_linear_solve(
        lambda v: v, x, lambda _, b: _square(b)
    ),
    "constant": jax.jit(lambda x: x @ np.eye(9, dtype=np.float32)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_the_walk_finds_a_nested_array(name):
    assert largest_array(jax.make_jaxpr(HIDDEN[name])(array(9)))[0] == 81
