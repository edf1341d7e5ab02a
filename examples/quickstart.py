"""An optax chain, hard constraints, a batch of QPs, and routes for uncertain demand."""

import time
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from _common import command_line, save_figure
from dp import _instances
from matplotlib.axes import Axes
from sklearn.datasets import load_digits
from tqdm import trange

import jaxopt_suite
from jaxopt_suite import dp, io, layers, optimizers, plot, qp, sets


def train_digits(epochs: int, ax: Axes) -> None:
    print("\n1. An Equinox network on the digits, with cautious weight decay")
    images, labels = map(np.asarray, load_digits(return_X_y=True))
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(images)), [389])
    images, labels = jnp.asarray(images / 16), jnp.asarray(labels)
    model = eqx.nn.MLP(64, 10, width_size=128, depth=2, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    batches = len(train) // 64
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(),
        optimizers.add_cautious_decayed_weights(0.3),
        optax.scale_by_learning_rate(
            optax.cosine_decay_schedule(5e-3, epochs * batches)
        ),
    )

    def evaluate(params: Any, rows: Any) -> tuple[jax.Array, jax.Array]:
        logits = jax.vmap(eqx.combine(params, rest))(images[rows])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows])
        return loss.mean(), (logits.argmax(1) == labels[rows]).mean()

    def step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
        params, state = carry
        grads, _ = jax.grad(evaluate, has_aux=True)(params, rows)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def epoch(carry: tuple, order: Any) -> tuple[tuple, tuple]:
        carry, _ = jax.lax.scan(step, carry, order.reshape(batches, -1))
        return carry, (evaluate(carry[0], train)[0], *evaluate(carry[0], test))

    carry, curves = (params, optimizer.init(params)), []
    for _ in trange(epochs, desc="epochs"):
        carry, figures = epoch(carry, rng.permutation(train))
        curves.append(np.array(figures))
    print(f"Test accuracy: {curves[-1][2]:.1%}")
    ax.semilogy(range(1, epochs + 1), np.array(curves)[:, :2], label=["train", "test"])
    ax.set(xlabel="epoch", ylabel="loss", title=f"Digits: {curves[-1][2]:.1%} right")
    ax.legend()


def constrain_network() -> None:
    print("\n2. A network whose outputs always lie in a constraint set")
    keys = jax.random.split(jax.random.key(0), 3)
    exposure = jax.random.normal(keys[0], (4, 10))
    constraints = {
        "budget": sets.Equality(jnp.ones((1, 10)), 1.0),
        "exposure": sets.Inequality(exposure, lower=-0.5, upper=0.5),
        "shares": sets.Box(0.0, 0.3),
    }
    network = eqx.nn.MLP(5, 10, width_size=32, depth=1, key=keys[1])
    layer: Any = layers.ProjectionLayer(constraints)
    inputs = jax.random.normal(keys[2], (1024, 5))
    for name, model in (
        ("raw", network),
        ("projected", eqx.nn.Sequential([network, layer])),
    ):
        outputs = eqx.filter_vmap(model)(inputs)
        worst = max(jax.vmap(x.violation)(outputs).max() for x in constraints.values())
        print(f"Largest violation of 1024 {name} outputs: {worst:.1e}")


def solve_portfolios() -> None:
    print("\n3. A batch of quadratic programs, and its gradient")
    keys = jax.random.split(jax.random.key(0))
    loadings = jax.random.normal(keys[0], (30, 5))
    risk = loadings @ loadings.T / 5 + 0.1 * jnp.eye(30)
    returns = 0.2 * jax.random.normal(keys[1], (256, 30))

    def mean_cost(cap: float) -> tuple[jax.Array, qp.QPSolution]:
        def invest(gains: jax.Array) -> qp.QPSolution:
            return qp.solve_qp(
                risk, -gains, A=jnp.ones((1, 30)), b=jnp.ones(1), lb=0.0, ub=cap
            )

        solutions = jax.vmap(invest)(returns)
        return solutions.value.mean(), solutions

    slope, solutions = jax.jit(jax.grad(mean_cost, has_aux=True))(0.1)
    print(solutions)
    print(f"Slope of the mean cost in the largest share allowed: {slope:.3f}")


def plan_routes(
    instance: io.RoutingInstance, steps: int, total: int, axes: Any
) -> None:
    problem = instance.problem
    sample_key, search_key, test_key = jax.random.split(jax.random.key(0), 3)
    samples = {
        "nominal demands": instance.demands[None],
        "256 scenarios": _instances.draw_demands(sample_key, instance, 256),
    }
    tours = {}
    for number, (name, demands) in enumerate(samples.items(), 4):
        print(f"\n{number}. A tour of {instance.name} for {name}", flush=True)
        solution = dp.optimize_tour(
            demands, **problem, key=search_key, max_steps=steps, progress=True
        )
        print(solution)
        if not solution.success:
            raise SystemExit(jaxopt_suite.Status(int(solution.status)).message)
        tours[name] = solution.x

    def cost_fn(key: jax.Array) -> jax.Array:
        demands = _instances.draw_demands(key, instance)
        nominal, ours = (dp.split(x, demands, **problem).cost for x in tours.values())
        return jnp.stack([nominal, ours, nominal - ours])

    print(f"\n6. Both tours on {total:,} fresh scenarios", flush=True)
    start = time.perf_counter()
    estimate = dp.saa_simulate(cost_fn, total, key=test_key, progress=True)
    means, errors = np.array(estimate.mean), np.array(estimate.standard_error)
    seconds = time.perf_counter() - start
    names = [f"planned for {name}" for name in tours] + ["saving"]
    for name, mean, error in zip(names, means, errors, strict=True):
        print(f"{name:>28}: {mean:9.1f} +- {error:.2f}")
    print(f"Saving: {means[2] / means[0]:.1%}. Compiled and run in {seconds:.1f} s.")

    fresh = _instances.draw_demands(test_key, instance, 20_000)
    splits = {
        name: dp.split(tour, fresh, **problem, return_routes=True)
        for name, tour in tours.items()
    }
    plot.cost_distribution({name: x.cost for name, x in splits.items()}, ax=axes[1])
    axes[1].set_title("Fresh scenarios, by what the tour was planned for")
    routes = splits["256 scenarios"].routes(scenario=0)
    if instance.coordinates is None:
        axes[0].set_axis_off()
        axes[0].text(0.5, 0.5, "The file has no coordinates.", ha="center")
    else:
        plot.routes(instance.coordinates, routes, ax=axes[0])
    axes[0].set_title(f"{instance.name}: {len(routes)} routes in one scenario")


def main() -> None:
    parser = command_line(__doc__)
    _instances.add_arguments(parser)
    options = parser.parse_args()
    instance = _instances.load(options, 20 if options.quick else 100)
    epochs, steps, total = (3, 100, 10_000) if options.quick else (40, 2500, 1_000_000)

    jaxopt_suite.show_config()
    figure, axes = plt.subplots(1, 3, figsize=(15, 4.8), layout="constrained")
    train_digits(epochs, axes[0])
    constrain_network()
    solve_portfolios()
    plan_routes(instance, steps, total, axes[1:])
    save_figure("quickstart", figure)


if __name__ == "__main__":
    main()
