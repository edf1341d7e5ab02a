"""`ProjectionLayer`, on sets built around a known projection.

A factor for each unknown changes the metric, and so the projection. It is still tried:
the problem is then built in the scaled unknowns, and its rows mix all sizes.
"""

import decimal
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import Status, layers, sets
from tests.fuzz.harness import Family, Units

# Two blocks, each of 4 unknowns with a box, an equality and 3 other rows.
N, HALF, ROWS = 8, 4, 6
# The layer's defaults, by the bytes of the dtype.
_RTOL = {4: 3e-6, 8: 1e-8}


def _matrices(rng, units, shared):
    """With `shared`, a last row that is never active joins the blocks."""
    blocks = np.kron(np.eye(2), np.ones((1, HALF)))
    A = blocks * rng.normal(size=(2, N))
    C = blocks.repeat(ROWS // 2, 0) * rng.normal(size=(ROWS, N))
    C[-1] = np.where(shared, 1, C[-1])
    unknowns = units.unknowns(N)
    A, C = (units.rows((len(x), 1)) * x / unknowns for x in (A, C))
    return A, C, unknowns


def _around(rng, units, A, C, unknowns, *, far=False, ball=False, empty=False):
    """Returns bounds and a raw point, for a projection with a known active set."""
    size = unknowns * np.repeat(rng.permutation([1, units.block()]), HALF)
    x = size * rng.normal(size=N) + units.origin(N)
    G = np.vstack([np.eye(N), C])
    side = np.zeros(len(G))
    for own in np.array([[0, 1, 2, 3, 8, 9, 10], [4, 5, 6, 7, 11, 12, 12]]):
        active = rng.choice(np.unique(own), rng.integers(4 - ball), replace=False)
        side[active] = rng.choice([-1, 1], len(active))
    if rng.uniform() < 0.5:  # bounds of zero have no terms of their own
        x = np.where((side[:N] != 0) & (units.change == "plain"), 0, x)
    reach = np.linalg.norm(G * size, axis=1)
    lower = G @ x - reach * rng.uniform(0.2, 2, len(G)) * (side >= 0)
    upper = G @ x + reach * rng.uniform(0.2, 2, len(G)) * (side <= 0)
    # Each multiplier moves the unknown with the largest coefficient by its own size.
    rows = np.vstack([A, G])
    push = 1 / np.max(abs(rows) / size, axis=1)
    push *= 10 ** rng.uniform(0, 5) if far else 1
    mu = push * np.append(rng.normal(size=2), side * rng.uniform(0.2, 2, len(G)))
    data = {"raw": x + mu @ rows, "A": A, "b": A @ x, "C": C}
    if empty:  # a corner of the first block's box is the best that this row can do
        gap = reach[N] * 10 ** rng.uniform(-2, 0)
        lower[N] = np.maximum(C[0] * lower[:N], C[0] * upper[:N]).sum() + gap
        upper[N] = lower[N] + reach[N]
    data |= {"lower": lower, "upper": upper}
    if ball:
        arm = rng.normal(size=HALF) * size[:HALF]
        bend = rng.uniform(0.2, 2) * (rng.uniform() < 0.7)
        data["raw"][:HALF] += bend * arm
        data["center"] = x[:HALF] - arm
        data["radius"] = np.linalg.norm(arm) * (1 if bend else 1.5)
    # The gradient of a sum of squares has the sizes of the unknowns.
    data["cotangent"] = rng.normal(size=N) * rng.choice([size, np.ones(N)])
    truth = {"x": x, "side": side, "mu": mu, "size": size, "empty": empty}
    return data, truth | {"bend": bend if ball else 0}


def _draw(rng, units, dtype, **kind):
    A, C, unknowns = _matrices(rng, units, rng.uniform() < 0.5)
    return _around(rng, units, A, C, unknowns, **kind)


def _layer(A, C, ball=False):
    constraints = [sets.Equality(A, 0), sets.Box(0, 1), sets.Inequality(C, 0, 1)]
    if ball:
        constraints.append(sets.L2Ball(1, center=0, indices=range(HALF)))
    return layers.ProjectionLayer(constraints)


def _fields(data):
    fields = {
        0: {"b": data["b"]},
        1: {"lower": data["lower"][:N], "upper": data["upper"][:N]},
        2: {"lower": data["lower"][N:], "upper": data["upper"][N:]},
    }
    if "radius" in data:
        fields[3] = {"radius": data["radius"], "center": data["center"]}
    return fields


def _solve(data, fixed=False):
    fields = _fields(data)
    if fixed:
        layer = _layer(*_fixed_matrices())
    else:
        layer = _layer(np.ones((2, N)), np.ones((ROWS, N)), "radius" in data)
        fields[0]["A"], fields[2]["C"] = data["A"], data["C"]

    def point(raw):
        found = layer.solve(raw, fields)
        return found.x, found

    x, pull_back, found = jax.vjp(point, jnp.asarray(data["raw"]), has_aux=True)
    return found.status, found.steps, x, pull_back(data["cotangent"])[0]


@functools.cache
def _fixed_matrices():
    rng = np.random.default_rng(0)
    A, C, _ = _matrices(rng, Units("rows", rng), True)
    return tuple(x.astype("f4").astype(float) for x in (A, C))


def _draw_fixed(rng, units, dtype):
    """The matrices are factored on the host. Only the origin and a block can change."""
    return _around(rng, units, *_fixed_matrices(), np.ones(N))


def _judge(data, truth, found):
    status, _, x, gradient = found
    eps = np.finfo(x.dtype).eps
    rtol = _RTOL[x.dtype.itemsize]
    data = jax.tree.map(lambda x: np.asarray(x, float), data)
    G = np.vstack([np.eye(N), data["C"]])
    if truth["empty"]:
        corner = np.maximum(G[N] * data["lower"][:N], G[N] * data["upper"][:N])
        if data["lower"][N] - corner.sum() < 50 * eps * abs(corner).sum():
            return None
        assert status != Status.SOLVED, "an empty set is SOLVED"
        return status == Status.INFEASIBLE

    # First-order perturbation theory, for a relative change of each number.
    active = np.append([True, True], truth["side"] != 0)
    rows, mu = np.vstack([data["A"], G])[active], truth["mu"][active]
    metric, want, raw = np.ones(N), truth["x"], data["raw"]
    if truth["bend"]:
        arm = np.pad(want[:HALF] - data["center"], (0, HALF))
        rows, mu = np.vstack([rows, arm]), np.append(mu, truth["bend"])
        metric[:HALF] += truth["bend"]
    length = np.linalg.norm(rows, axis=1)
    rows, mu = rows / length[:, None], mu * length
    scaled = rows / metric**0.5
    if np.linalg.cond(scaled) > 1e-3 / eps:
        return None
    inverse, linked = np.zeros((N, len(rows))), np.kron(np.eye(2), np.ones((4, 4)))
    for part in slice(HALF), slice(HALF, N):
        own = rows[:, part].any(1)
        inverse[part, own] = np.linalg.pinv(scaled[own, part])
    jacobian = (np.eye(N) - inverse @ scaled) / np.sqrt(np.outer(metric, metric))

    def change(sizes, row_sizes):
        forces = metric * sizes + abs(mu) @ abs(rows)
        return abs(jacobian) @ forces + abs(inverse) @ (abs(rows) @ row_sizes)

    # No row is resolved more finely than the typical size within its block.
    sizes = np.maximum(abs(raw), abs(want))
    typical = linked @ sizes / HALF
    near = np.minimum(typical, 100 * np.linalg.norm(want))
    move = np.minimum(typical, np.linalg.norm(raw - want))
    allowed = 30 * eps * (change(typical, near) + near)
    allowed += 10 * rtol * (change(move, move) + move)
    slack = np.minimum(G @ want - data["lower"], data["upper"] - G @ want)
    sure = (abs(G) @ allowed < slack)[~active[2:]].all()
    if status != Status.SOLVED:
        assert status in (Status.STALLED, Status.MAX_STEPS) or not sure, Status(status)
        return False if sure else None
    assert (abs(x - want) <= allowed).all(), f"x is off by {x - want}, not {allowed}"

    # The derivative jumps where rounding can change the active set.
    sure &= (abs(inverse.T) @ allowed < abs(mu))[2:].all()
    if sure and np.isnan(gradient).any():
        return False
    if sure:
        cotangent = linked @ abs(data["cotangent"])
        error = max(rtol, eps * 25) * 100 * (linked @ np.linalg.norm(inverse, axis=1))
        if truth["bend"]:
            error[:HALF] += 4 * allowed[:HALF].sum() / np.linalg.norm(arm)
        off = abs(gradient - jacobian @ data["cotangent"])
        assert (off <= error * cotangent).all(), f"the gradient is off by {off}"
    return True


def _kkt(rows):
    """The projection's KKT matrix, and its inverse from 80 digits."""
    K = np.block([[np.eye(N), rows.T], [rows, np.zeros((len(rows),) * 2)]])
    with decimal.localcontext(prec=80):
        both = np.vectorize(decimal.Decimal)(np.hstack([K, np.eye(len(K))]))
        for i in range(len(K)):
            both[i] /= both[i, i]
            others = np.flatnonzero((both[:, i] != 0) & (np.arange(len(K)) != i))
            both[others] -= both[others, i, None] * both[i]
    return K, both[:, len(K) :].astype(float)


def _draw_mixed(rng, units, dtype):
    """Each row mixes units, and each entry of raw has its own unknown's size.

    So multipliers cancel by many orders, which those of `_around` do not.
    """
    size = units.unknowns(N)
    if units.change != "unknowns":
        size = 10 ** rng.uniform(-2, 2, N)
    size[0] *= units.block() ** 0.5
    mixing = units.rows((2 + ROWS, 1)) * rng.normal(size=(2 + ROWS, N)) / size
    A, C = np.split(mixing, [2])
    G, (x, raw) = np.vstack([np.eye(N), C]), size * rng.normal(size=(2, N))
    origin = units.origin(N) * size
    active = rng.permutation(len(G)) < rng.integers(N - 1)
    rows = np.vstack([A, G[active]])
    y, mu = np.split(_kkt(rows)[1] @ np.append(raw, rows @ x), [N])
    side, reach = np.zeros(len(G)), np.linalg.norm(G * size, axis=1)
    side[active] = np.sign(mu[2:])
    z = G @ (y + origin)
    data = {
        "raw": raw + origin,
        "A": A,
        "b": A @ (y + origin),
        "C": C,
        "lower": z - reach * rng.uniform(0.2, 2, len(G)) * (side >= 0),
        "upper": z + reach * rng.uniform(0.2, 2, len(G)) * (side <= 0),
        "tangent": (size * rng.normal(size=N), A @ (size * rng.normal(size=N))),
        "cotangent": rng.normal(size=N) / size,
    }
    return data, {"side": side, "size": size}


def _solve_both_modes(data):
    layer = _layer(np.ones((2, N)), np.ones((ROWS, N)))

    def point(raw, b):
        fields = _fields(data)
        fields[0], fields[2]["C"] = {"A": data["A"], "b": b}, data["C"]
        found = layer.solve(raw, fields)
        return found.x, found.status

    inputs = data["raw"], data["b"]
    x, linear, status = jax.linearize(point, *inputs, has_aux=True)
    gradient = jax.linear_transpose(linear, *inputs)(data["cotangent"])
    return status, x, linear(*data["tangent"]), jnp.concatenate(gradient)


def _judge_mixed(data, truth, found):
    """Each entry in its own units, by the componentwise bound of Skeel."""
    status, x, tangent, gradient = found
    eps, rtol = np.finfo(x.dtype).eps, _RTOL[x.dtype.itemsize]
    data = jax.tree.map(lambda x: np.asarray(x, float), data)
    side, size, A = truth["side"], truth["size"], data["A"]
    G, active = np.vstack([np.eye(N), data["C"]]), side != 0
    K, inverse = _kkt(np.vstack([A, G[active]]))

    def solve(*parts):
        rhs = np.concatenate(parts)
        rhs = np.pad(rhs, (0, len(K) - len(rhs)))
        solution = inverse @ rhs
        return solution, abs(inverse) @ (abs(K) @ abs(solution) + abs(rhs))

    bounds = np.where(side > 0, data["upper"], data["lower"])[active]
    want, change = solve(data["raw"], data["b"], bounds)
    # The manual's rule: no entry counts as less than the harmonic mean of all, and rtol
    # applies up to the length of the move.
    sizes = np.max([size, abs(data["raw"]), abs(want[:N])], axis=0)
    sizes = np.maximum(sizes, N / (1 / sizes).sum())
    length = np.linalg.norm(data["raw"] - want[:N])
    move = np.maximum(size, np.minimum(sizes, length))
    errors = abs(K[:, :N]) @ (8 * eps * sizes + 3 * rtol * move)
    # An idle row's error is a small multiplier, which acts within the equalities.
    normals = G[~active] @ _kkt(A)[1][:N, :N]
    lengths = np.linalg.norm(normals, axis=1)
    idle = rtol * np.minimum(abs(G[~active]) @ sizes / lengths, length) / lengths
    allowed = 30 * eps * change + abs(inverse) @ errors
    allowed += abs(inverse[:, :N] @ normals.T) @ idle
    slack = np.minimum(G @ want[:N] - data["lower"], data["upper"] - G @ want[:N])
    # Beyond this, rounding can change the active set.
    if not (abs(G) @ allowed[:N] < slack)[~active].all():
        return None
    if not (allowed[N + 2 :] < side[active] * want[N + 2 :]).all():
        return None
    if status != Status.SOLVED:
        assert status in (Status.STALLED, Status.MAX_STEPS), Status(status)
        return False
    off = abs(x - want[:N])
    assert (off <= allowed[:N]).all(), f"x is off by {off / size} units"

    for name, got, rhs, unit in (
        ("tangent", tangent, data["tangent"], size),
        ("gradient", gradient, [data["cotangent"]], 1 / np.append(size, abs(A) @ size)),
    ):
        want, change = (x[: len(got)] for x in solve(*rhs))
        off = abs(got - want)
        wrong = off > 100 * rtol * (change + unit)
        assert not wrong.any(), f"the {name} is off by {off / unit} units"
    return np.isfinite(tangent).all() and np.isfinite(gradient).all()


def _family(label, draw, solve=_solve, judge=_judge, contract=False):
    return Family(
        name=f"layers.ProjectionLayer:{label}",
        draw=draw,
        solve=solve,
        judge=judge,
        floor={"float32": 0.98, "float64": 0.995},
        contract=contract,
        batch=48,
    )


FAMILIES = [
    _family("fixed", _draw_fixed, functools.partial(_solve, fixed=True), contract=True),
    _family("by sample", _draw),
    _family("far", functools.partial(_draw, far=True)),
    _family("ball", functools.partial(_draw, ball=True)),
    _family("mixed units", _draw_mixed, _solve_both_modes, _judge_mixed),
    _family("empty", functools.partial(_draw, empty=True)),
]
