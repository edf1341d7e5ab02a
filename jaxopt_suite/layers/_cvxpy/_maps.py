"""The affine maps from a CVXPY problem's parameters to its QP, and back from x.

Under the rules of disciplined parametrized programming (DPP) they are fixed. CVXPY
finds them: Agrawal et al., "Differentiable convex optimization layers" (2019).
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import BCOO

from jaxopt_suite import qp
from jaxopt_suite._core import checks, import_extra


class _Terms(NamedTuple):
    """What one parameter adds: `coefficients * parameter[sources]` at `targets`."""

    targets: Any
    sources: Any
    coefficients: Any


class Affine(eqx.Module):
    """A vector, or the entries of a sparse matrix, as a function of the parameters."""

    constant: Any
    terms: tuple[
        _Terms | None, ...
    ]  # None keeps it shared by a batch of that parameter
    indices: Any = None
    shape: tuple[int, int] | None = eqx.field(static=True, default=None)

    def __call__(self, values: Sequence[Array], dtype: Any) -> Any:
        """Takes the parameters' values, flattened."""
        total = self.constant.astype(dtype)
        for terms, value in zip(self.terms, values, strict=True):
            if terms is not None:
                added = terms.coefficients.astype(dtype) * value[terms.sources]
                total = total.at[terms.targets].add(added, indices_are_sorted=True)
        if self.shape is None:
            return total
        return BCOO((total, self.indices), shape=self.shape)


class Maps(NamedTuple):
    """All that a layer keeps of its problem."""

    arguments: dict[str, Affine]  # of `solve_qp`
    offset: Affine  # of the objective
    outputs: tuple[Any, ...]  # each variable's positions in x, or n for a zero


def _check_leaves(name: str, given: Any, known: list[Any], kind: type) -> None:
    checks.instance(name, given, list | tuple, f"a list of cvxpy.{kind.__name__}")
    ids = {x.id for x in known}
    for one in given:
        if not isinstance(one, kind) or one.id not in ids:
            raise ValueError(f"{name} must be the problem's {name}, got {one!r}.")


def _reduced(problem: Any, parameters: Any, variables: Any) -> tuple[Any, Any]:
    """Returns CVXPY's program and its chain of reductions, or refuses the problem."""
    cp = import_extra("cvxpy", "cvxpy")
    checks.instance("problem", problem, cp.Problem, "a cvxpy.Problem")
    _check_leaves("parameters", parameters, problem.parameters(), cp.Parameter)
    _check_leaves("variables", variables, problem.variables(), cp.Variable)
    if sorted(x.id for x in parameters) != sorted(x.id for x in problem.parameters()):
        raise ValueError(
            f"parameters must be each of {problem.parameters()}, got {parameters}."
        )
    if any(x.is_complex() for x in (*parameters, *problem.variables())):
        raise ValueError("problem must be real, got a complex variable or parameter.")
    if problem.is_mixed_integer():
        raise ValueError("problem must be continuous, got an integer variable.")
    if not problem.is_dcp():
        raise ValueError(
            "problem must be convex by CVXPY's rules (DCP), got one that is not."
        )
    fresh = cp.Problem(problem.objective, problem.constraints)  # keeps the user's cache
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            data, chain, _ = fresh.get_problem_data(qp.cvxpy_solver(), enforce_dpp=True)
    except cp.error.DPPError as error:
        raise ValueError(
            "problem must be DPP, got one whose data are not affine in its parameters. "
            "Make each product or function of parameters a parameter of its own."
        ) from error
    except cp.SolverError as error:
        raise ValueError(
            "problem must reduce to a QP, got one that needs a cone, as a 2-norm, a "
            f"logarithm or a quadratic constraint does. CVXPY says: {error}"
        ) from error
    return data[cp.settings.PARAM_PROB], chain


def _numbered(shape: tuple[int, ...], first: int) -> np.ndarray:
    return (first + np.arange(math.prod(shape), dtype=float)).reshape(shape, order="F")


def _column_owners(program: Any, chain: Any, parameters: Any) -> np.ndarray:
    """For each column of CVXPY's maps: its parameter, and the entry of that. Or -1."""
    owners = np.full((2, program.total_param_size + 1), -1)
    for k, parameter in enumerate(parameters):
        positions = {parameter.id: np.arange(parameter.size).reshape(parameter.shape)}
        for reduction in chain.reductions:
            positions = reduction.param_forward(positions)
        for label, entries in positions.items():
            if (first := program.param_id_to_col.get(label)) is not None:
                columns = first + np.arange(np.size(entries))
                owners[0, columns], owners[1, columns] = k, np.ravel(entries, "F")
    return owners


def _outputs(program: Any, chain: Any, variables: Any) -> tuple[np.ndarray, ...]:
    positions = {
        x.id: _numbered(x.shape, program.var_id_to_col[x.id] + 1)
        for x in program.variables
    }
    for reduction in reversed(chain.reductions):
        positions = reduction.var_forward(positions)
    found = (positions[x.id] for x in variables)
    found = (x.toarray() if scipy.sparse.issparse(x) else np.asarray(x) for x in found)
    return tuple(
        (x.astype(np.int32).reshape(variable.shape) - 1) % (program.x.size + 1)
        for x, variable in zip(found, variables, strict=True)
    )


def find_maps(problem: Any, parameters: Any, variables: Any) -> Maps:
    """Reduces a problem to `solve_qp`'s arguments."""
    program, chain = _reduced(problem, parameters, variables)
    owner, entry = _column_owners(program, chain, parameters)
    n, equalities = program.x.size, program.cone_dims.zero
    m = equalities + program.cone_dims.nonneg

    def affine(size: int, target: Any, column: Any, value: Any, **more: Any) -> Affine:
        constant, order = np.zeros(size), np.argsort(target, kind="stable")
        target, column, value = (x[order] for x in (target, column, value))
        fixed = column == len(owner) - 1
        np.add.at(constant, target[fixed], value[fixed])
        terms = (
            _Terms(np.int32(target[own]), np.int32(entry[column[own]]), value[own])
            if (own := owner[column] == k).any()
            else None
            for k in range(len(parameters))
        )
        return Affine(constant, tuple(terms), **more)

    def entries(tensor: Any) -> tuple[Any, ...]:
        found = scipy.sparse.coo_array((0, 1) if tensor is None else tensor)
        kept = found.data != 0
        return np.int64(found.row[kept]), found.col[kept], np.float64(found.data[kept])

    def block(tensor: Any, height: int, rows: range, of: range, sign: int) -> Affine:
        """A part of a matrix, whose entries by columns are the tensor's rows."""
        flat, column, value = entries(tensor)
        j, i = np.divmod(flat, max(height, 1))
        own = (i >= rows.start) & (i < rows.stop) & (j >= of.start) & (j < of.stop)
        i, j, rest = i[own] - rows.start, j[own], (column[own], sign * value[own])
        if of is vector:
            return affine(len(rows), i, *rest)
        places, target = np.unique(i * n + j, return_inverse=True)
        indices = np.stack(np.divmod(places, n), 1).astype(np.int32)
        return affine(len(places), target, *rest, indices=indices, shape=(len(rows), n))

    def part(tensor: Any, rows: range) -> Affine:
        i, column, value = entries(tensor)
        own = (i >= rows.start) & (i < rows.stop)
        return affine(len(rows), i[own] - rows.start, column[own], value[own])

    # CVXPY's rows are M x + v = 0 and then M x + v >= 0, with v as a last column.
    every, vector = range(n), range(n, n + 1)
    arguments = {
        "P": block(program.P, n, every, every, 1),
        "q": part(program.q, every),
        "A": block(program.A, m, range(equalities), every, 1),
        "b": block(program.A, m, range(equalities), vector, -1),
        "G": block(program.A, m, range(equalities, m), every, -1),
        "h": block(program.A, m, range(equalities, m), vector, 1),
    }
    bounds = {
        "lb": (program.lb_tensor, program.lower_bounds),
        "ub": (program.ub_tensor, program.upper_bounds),
    }
    for name, (tensor, fixed) in bounds.items():
        if tensor is not None:
            arguments[name] = part(tensor, every)
        elif fixed is not None:
            arguments[name] = Affine(np.float64(fixed), (None,) * len(parameters))
    return Maps(arguments, part(program.q, vector), _outputs(program, chain, variables))


def pick(x: Array, outputs: Sequence[Array]) -> tuple[Array, ...]:
    """Returns the variables' values."""
    padded = jnp.pad(x, (0, 1))
    return tuple(padded[positions] for positions in outputs)
