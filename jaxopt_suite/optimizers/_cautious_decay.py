"""Cautious weight decay: decay only where it agrees with the optimizer's step.

"Cautious Weight Decay", ICLR 2026, OpenReview Gwe6gbGng5.

With the optimizer's direction u, each coordinate of the parameters x takes the step

    x <- x - learning_rate * (u + weight_decay * x * [u * x >= 0]).

That is `_decay`. The optimizers at the end of the file put it into AdamW, Lion, SGD and
Muon, and are called as optax's are.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import (
    Mask,
    at_step,
    check_adam,
    keeping_dtypes,
    map_with_params,
    masked,
    scale_by_rate,
)
from jaxopt_suite.optimizers._layers import Layers
from jaxopt_suite.optimizers._layout import (
    LayoutLike,
    check_layout,
    is_layout_entry,
    matrices,
    read_leaves,
)
from jaxopt_suite.optimizers._report import Reading, report
from jaxopt_suite.optimizers._sharding import partitioned
from jaxopt_suite.optimizers._wrappers import held_back, with_extra_args


class CautiousDecayState(NamedTuple):
    """The step count, for schedules."""

    count: Array


def _decay(
    rate: optax.ScalarOrSchedule, mask: Mask, *, finished: bool
) -> optax.GradientTransformationExtraArgs:
    """Adds the gated decay to directions, or subtracts it from `finished` updates."""

    def init(params: optax.Params) -> optax.OptState:
        del params
        if callable(rate):
            return CautiousDecayState(jnp.zeros((), jnp.int32))
        return optax.EmptyState()

    def update(
        updates: optax.Updates,
        state: Any,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        del extra_args
        strength = rate
        if callable(rate):
            strength = rate(state.count)
            state = CautiousDecayState(optax.safe_increment(state.count))

        def decay(update: Any, param: Any) -> Array:
            sign = _inward(param, finished=finished)
            amount = jnp.asarray(strength, jnp.result_type(update, param)) * abs(param)
            # With a second use of `update`, XLA's CPU backend would store Adam's
            # quotient in a temporary array, and the step would take twice as long.
            shrink = sign * update
            return sign * (shrink + jnp.where(shrink >= 0, amount, 0))

        return map_with_params("cautious weight decay", decay, updates, params), state

    return masked(optax.GradientTransformationExtraArgs(init, update), mask)


def _inward(param: Array, *, finished: bool) -> Array:
    """Returns the sign of an update that shrinks the parameter.

    The gate multiplies by this and not by the parameter, as the product of two small
    numbers would underflow to 0, and pass.
    """
    one = jnp.ones_like(param)
    return jnp.where((param < 0) != finished, -one, one)


def add_cautious_decayed_weights(
    weight_decay: optax.ScalarOrSchedule, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Adds weight decay where the update already moves the weight towards zero.

    For the incoming direction u and the parameter x, in each coordinate::

        u <- u + weight_decay * x    where u * x >= 0

    It takes the place of `optax.add_decayed_weights`: after the `scale_by_...` step
    and **before** the learning rate. After a finished optimizer such as `optax.adam`,
    it would push weights away from zero; use `with_cautious_weight_decay` there. A leaf
    frozen by a zero update still decays, unless `mask` leaves it out.

    Args:
        weight_decay: The strength, or a schedule of it.
        mask: A pytree of booleans, true for the leaves to decay, or a function of the
            parameters that returns one. A function is static for `inject_hyperparams`.

    Returns:
        The transformation. Its `update` needs the parameters, which must be real.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> decay = optimizers.add_cautious_decayed_weights(0.5)
        >>> params, direction = jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])
        >>> decay.update(direction, decay.init(params), params)[0]
        Array([2., 1.], dtype=float32)

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    checks.scalar_or_schedule("weight_decay", weight_decay)
    return _decay(weight_decay, mask, finished=False)


def with_cautious_weight_decay(
    inner: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives any finished optimizer cautious weight decay.

    For the update d that `inner` would add to the parameter x, in each coordinate::

        d <- d - learning_rate * weight_decay * x    where d * x <= 0

    Args:
        inner: A complete optimizer with its own weight decay off. `optax.adamw` and
            `optax.lion` decay by default. It gets the extra arguments of `update`, and
            is static for `inject_hyperparams`. Nothing decays while an
            `optax.MultiSteps` in it accumulates, or an `optax.apply_if_finite` skips.
        learning_rate: The rate or schedule that `inner` uses.
        weight_decay: The strength, or a schedule of it.
        mask: As for `add_cautious_decayed_weights`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.with_cautious_weight_decay(optax.sgd(0.5), 0.5, 0.5)
        >>> params, grads = jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])
        >>> optimizer.update(grads, optimizer.init(params), params)[0]
        Array([-1. , -0.5], dtype=float32)

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    checks.optimizer("inner", inner)
    checks.scalar_or_schedule("learning_rate", learning_rate)
    checks.scalar_or_schedule("weight_decay", weight_decay)

    def rate(count: Any) -> Any:
        return at_step(learning_rate, count) * at_step(weight_decay, count)

    scheduled = callable(learning_rate) or callable(weight_decay)
    decay = _decay(rate if scheduled else rate(0), mask, finished=True)
    optimizer = with_extra_args(inner)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        before, decay_state = state
        updates, after = optimizer.update(updates, before, params, **extra_args)
        found = decay.update(updates, decay_state, params)
        # The zeros of a step that was held back would open every gate.
        if (held := held_back(updates, before, after)) is not None:
            found = optax.tree.where(held, (updates, decay_state), found)
        return found[0], (after, found[1])

    return optax.GradientTransformationExtraArgs(
        lambda params: (optimizer.init(params), decay.init(params)), update
    )


def cautious_decay_share(updates: optax.Updates, params: optax.Params) -> Array:
    """Returns the fraction of coordinates whose gate is open, as a diagnostic.

    Ordinary weight decay acts on all of them; cautious decay typically on about half.

    Args:
        updates: What a complete optimizer returned, with cautious decay or without.
        params: The parameters before those updates.

    Returns:
        A float32 scalar between 0 and 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizers.cautious_decay_share(-jnp.ones(4), jnp.array([1.0, 2, 3, -4]))
        Array(0.75, dtype=float32)
    """

    def is_open(update: Any, param: Any) -> Array:
        return (_inward(param, finished=True) * update >= 0) | (param == 0)

    gates = map_with_params("cautious_decay_share", is_open, updates, params)
    gates = jax.tree.leaves(gates)
    total = sum((gate.sum(dtype=jnp.float32) for gate in gates), jnp.float32(0))
    return jnp.divide(total, float(sum(gate.size for gate in gates)))


def _finish(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Mask,
) -> optax.GradientTransformationExtraArgs:
    return optax.chain(
        keeping_dtypes(direction),
        add_cautious_decayed_weights(weight_decay, mask),
        scale_by_rate(learning_rate),
    )


def _check_decay_rates(**rates: ArrayLike) -> None:
    for name, rate in rates.items():
        checks.scalar(name, rate, 0, 1)


def adamw_cwd(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw` with cautious weight decay, and the same arguments and state.

    With Adam's direction u = m / (sqrt(v + eps_root) + eps), bias-corrected::

        x <- x - learning_rate * (u + weight_decay * x * [u * x >= 0])

    For `inject_hyperparams`, `mu_dtype` and a `mask` that is a function are static.

    Args:
        learning_rate: The step size, or a schedule of it.
        b1: The decay rate of the first moment.
        b2: The decay rate of the second moment.
        eps: Added to the denominator.
        eps_root: Added under the root.
        mu_dtype: The first moment's dtype. By default, each parameter's.
        weight_decay: The strength, or a schedule of it.
        mask: The leaves to decay, as for `add_cautious_decayed_weights`.
        nesterov: Whether to use Nesterov momentum.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.adamw_cwd(0.1, weight_decay=0.5)
        >>> params, grads = jnp.array([2.0, -2.0]), jnp.array([3.0, 3.0])
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> print(updates.round(3))
        [-0.2 -0.1]

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    check_adam(b1, b2, eps)
    checks.scalar("eps_root", eps_root)
    nesterov = checks.flag("nesterov", nesterov)
    adam = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return _finish(adam, learning_rate, weight_decay, mask)


def lion_cwd(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.lion` with cautious weight decay, and the same arguments and state.

    With Lion's direction u = sign(b1 * m + (1 - b1) * gradient)::

        x <- x - learning_rate * (u + weight_decay * x * [u * x >= 0])

    For `inject_hyperparams`, `mu_dtype` and a `mask` that is a function are static.

    Args:
        learning_rate: The step size, or a schedule of it.
        b1: The weight of the momentum in the direction.
        b2: The decay rate of the momentum.
        mu_dtype: The momentum's dtype. By default, each parameter's.
        weight_decay: The strength, or a schedule of it.
        mask: The leaves to decay, as for `add_cautious_decayed_weights`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.lion_cwd(0.25, weight_decay=0.5)
        >>> params, grads = jnp.array([2.0, -2.0]), jnp.array([3.0, 3.0])
        >>> print(optimizer.update(grads, optimizer.init(params), params)[0])
        [-0.5  -0.25]

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    _check_decay_rates(b1=b1, b2=b2)
    lion = optax.scale_by_lion(b1, b2, mu_dtype)
    return _finish(lion, learning_rate, weight_decay, mask)


def sgd_cwd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd` with cautious weight decay, which is off by default as optax's is.

    With the gradient, or its momentum, as the direction u::

        x <- x - learning_rate * (u + weight_decay * x * [u * x >= 0])

    For `inject_hyperparams`, `accumulator_dtype` and a `mask` that is a function are
    static.

    Args:
        learning_rate: The step size, or a schedule of it.
        momentum: The decay rate of the momentum, or None for none.
        nesterov: Whether the momentum is Nesterov's.
        accumulator_dtype: The momentum's dtype. By default, each parameter's.
        weight_decay: The strength, or a schedule of it.
        mask: The leaves to decay, as for `add_cautious_decayed_weights`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.sgd_cwd(0.5, weight_decay=0.5)
        >>> params, grads = jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])
        >>> print(optimizer.update(grads, optimizer.init(params), params)[0])
        [-1.  -0.5]

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    nesterov = checks.flag("nesterov", nesterov)
    if momentum is not None:
        _check_decay_rates(momentum=momentum)
        direction = optax.trace(momentum, nesterov, accumulator_dtype)
    elif nesterov or accumulator_dtype is not None:
        raise ValueError("nesterov and accumulator_dtype need a momentum, got None.")
    else:
        direction = optax.identity()
    return _finish(direction, learning_rate, weight_decay, mask)


def muon_cwd(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Any = (3.4445, -4.7750, 2.0315),
    ns_steps: int = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: ArrayLike | None = None,
    layout: LayoutLike = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.contrib.muon` with cautious weight decay, and the same arguments.

    The direction u is the orthogonalised momentum for matrices, and Adam's for the
    other leaves, which have a learning rate and a decay of their own::

        x <- x - learning_rate * (u + weight_decay * x * [u * x >= 0])

    For `inject_hyperparams`, `ns_steps`, `mu_dtype` and any function but a schedule are
    static.

    Args:
        learning_rate: The step size, or a schedule of it.
        ns_coeffs: The Newton-Schulz coefficients, or the name of one of optax's sets.
        ns_steps: The number of Newton-Schulz steps.
        beta: The decay rate of the momentum.
        eps: Added to denominators.
        weight_decay: The strength for Muon's leaves, or a schedule of it.
        weight_decay_mask: Which of Muon's leaves to decay, as `mask` is for
            `add_cautious_decayed_weights`.
        mu_dtype: The momentum's dtype. By default, each parameter's.
        nesterov: Whether to use Nesterov momentum.
        adaptive: Whether to scale by the dual norm of the momentum. Stacked layers each
            have their own, where optax adds them up.
        preconditioning: How a matrix is scaled before the Newton-Schulz steps.
        adam_b1: Adam's `b1`.
        adam_b2: Adam's `b2`.
        adam_eps_root: Adam's `eps_root`.
        adam_weight_decay: The strength for Adam's leaves, or a schedule of it.
        adam_learning_rate: The step size of Adam's leaves. By default `learning_rate`.
        muon_weight_dimension_numbers: A pytree of `optax.contrib.MuonDimensionNumbers`,
            with None for Adam's leaves, or a function of the parameters that returns
            one. By default, Muon takes the leaves with two axes, but for biases and
            norm scales.
        consistent_rms: The root mean square to scale Muon's updates to, or None.
        layout: In place of `muon_weight_dimension_numbers`, as for `scale_by_trion`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.muon_cwd(0.1, weight_decay=0.5)
        >>> params, grads = jnp.diag(jnp.array([2.0, -2.0])), jnp.eye(2)
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> print(f"{updates[0, 0] - updates[1, 1]:.3f}")  # only the first decays
        -0.100

    References:
        "Cautious Weight Decay", ICLR 2026.
    """
    if adam_learning_rate is None:
        adam_learning_rate = learning_rate
    else:
        checks.scalar_or_schedule("adam_learning_rate", adam_learning_rate)
    checks.scalar_or_schedule("adam_weight_decay", adam_weight_decay)
    _check_decay_rates(beta=beta, adam_b1=adam_b1, adam_b2=adam_b2)
    checks.scalar("eps", eps)
    checks.scalar("adam_eps_root", adam_eps_root)
    if consistent_rms is not None:
        checks.scalar("consistent_rms", consistent_rms, ends="()")
    options = ("frobenius", "spectral", "aol", "schatten")
    checks.choice("preconditioning", preconditioning, options)
    check_layout(layout)
    if layout is not None and muon_weight_dimension_numbers is not None:
        raise ValueError(
            f"layout must be None with muon_weight_dimension_numbers, got {layout!r}."
        )
    settings = {
        "ns_coeffs": ns_coeffs,
        "ns_steps": checks.count("ns_steps", ns_steps, least=1),
        "beta": beta,
        "eps": eps,
        "mu_dtype": mu_dtype,
        "nesterov": checks.flag("nesterov", nesterov),
        "adaptive": checks.flag("adaptive", adaptive),
        "preconditioning": preconditioning,
        "adam_b1": adam_b1,
        "adam_b2": adam_b2,
        "adam_eps_root": adam_eps_root,
        "consistent_rms": consistent_rms,
    }
    _muon(None, settings)  # optax checks the coefficients

    def numbers_of(params: optax.Params) -> Any:
        given = muon_weight_dimension_numbers
        if given is None:
            return _dimension_numbers(params, layout)
        return given(params) if callable(given) else given

    def init(params: optax.Params) -> optax.OptState:
        numbers = numbers_of(params)
        report(params, _muon_readings(params, numbers))
        return _muon(numbers, settings).init(params)

    def update(updates: optax.Updates, state: Any, params: Any = None) -> Any:
        arguments = updates, state, params, numbers_of(updates), settings
        return partitioned(_muon_direction, (updates, state), *arguments)

    identity = optax.identity()
    steps: dict[Any, optax.GradientTransformation] = {
        "muon": _finish(identity, learning_rate, weight_decay, weight_decay_mask),
        "adam": _finish(identity, adam_learning_rate, adam_weight_decay, None),
    }
    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.partition(steps, lambda params: _muon_labels(numbers_of(params), params)),
    )


def _muon(numbers: Any, settings: dict[str, Any]) -> optax.GradientTransformation:
    """Optax's Muon at a rate of -1, which leaves its direction as it is."""
    return keeping_dtypes(
        optax.contrib.muon(
            -1.0, muon_weight_dimension_numbers=lambda _: numbers, **settings
        )
    )


def _muon_direction(
    updates: optax.Updates, state: Any, params: Any, numbers: Any, settings: Any
) -> tuple[optax.Updates, optax.OptState]:
    muon = _muon(numbers, settings | {"adaptive": False})
    directions, new = muon.update(updates, state, params)
    if not settings["adaptive"]:
        return directions, new
    # Optax would take one dual norm for a whole stack of layers.
    old = state.inner_states["muon"].inner_state[0]

    def scaled(own: Any, *parts: Any) -> Any:
        def scale(direction: Array, grad: Array, mu: Array) -> Array:
            momentum = _muon_momentum(grad, mu, old.count, settings)
            return _by_dual_norm(direction, momentum, own, settings["consistent_rms"])

        return parts[0] if own is None else jax.tree.map(scale, *parts)

    trees = numbers, directions, updates, old.mu
    return jax.tree.map(scaled, *trees, is_leaf=is_layout_entry), new


def _muon_momentum(grad: Array, mu: Array, count: Array, settings: Any) -> Any:
    """Returns what optax's Muon orthogonalises, from the state before the step."""
    beta, count = settings["beta"], optax.safe_increment(count)
    mu = optax.tree.update_moment(grad, mu, beta, 1)
    if not settings["nesterov"]:
        return optax.tree.bias_correction(mu, beta, count)
    ahead = optax.tree.bias_correction(mu, beta, optax.safe_increment(count))
    return beta * ahead + (1 - beta) * optax.tree.bias_correction(grad, beta, count)


def _by_dual_norm(direction: Array, momentum: Array, numbers: Any, rms: Any) -> Array:
    """Scales each layer by the product of its momentum and its orthogonal factor."""
    sides = [np.atleast_1d(side).tolist() for side in numbers]
    fan_in, fan_out = (math.prod(direction.shape[i] for i in side) for side in sides)
    # The direction is that factor times this.
    if rms is None:
        scale = math.sqrt(max(1, fan_out / fan_in))
    else:
        scale = rms * math.sqrt(max(fan_in, fan_out))
    norm = jnp.sum(momentum * direction, sides[0] + sides[1], keepdims=True) / scale
    return (norm * direction).astype(direction.dtype)


def _dimension_numbers(params: optax.Params, layout: LayoutLike) -> Any:
    """Returns the layout as optax's Muon takes it."""
    numbers: list[Any] = [x and x.numbers for x in matrices(params, layout)]
    if layout is None:
        # Optax's default takes every matrix that no model has declared, vocabularies
        # too. On an empty one it would divide by zero.
        leaves = read_leaves(params)
        layers = Layers((leaf.path, leaf.own) for leaf in leaves)
        for i, leaf in enumerate(leaves):
            is_matrix = len(leaf.own) == 2 and not layers.is_vector(leaf.path)
            if leaf.axes is None and is_matrix and all(leaf.own):
                numbers[i] = optax.contrib.MuonDimensionNumbers()
    return jax.tree.unflatten(jax.tree.structure(params), numbers)


def _muon_readings(params: optax.Params, numbers: Any) -> Iterator[Reading]:
    labels = jax.tree.leaves(_muon_labels(numbers, params))
    yield from map(Reading, labels, matrices(params, lambda _: numbers, True))


def _muon_labels(numbers: Any, params: optax.Params) -> Any:
    """Says for each leaf whether `optax.contrib.muon` gives it to Muon or to Adam."""
    return jax.tree.map(
        lambda own, part: jax.tree.map(
            lambda _: "adam" if own is None else "muon", part
        ),
        numbers,
        params,
        is_leaf=is_layout_entry,
    )
