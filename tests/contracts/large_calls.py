"""Each public name at a large size, for row E8. `memory.py` explains the fields.

A transformation needs no entry here. Any other registered name needs one, or a reason
in `FIXED_SIZE`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from jaxopt_suite import (
    control,
    layers,
    manifolds,
    objectives,
    optimizers,
    pretrained,
    qp,
    rotations,
    search,
    sets,
    solvers,
)
from tests.contracts.cases import Transformation
from tests.contracts.memory import (
    KEY,
    Large,
    M,
    N,
    array,
    cases,
    grown,
    integers,
    one_update,
    with_gradient,
)
from tests.contracts.registry.search import look_up, rollout
from tests.manifolds.problems import weighted_distance

_ONE_ROTATION = (
    "align_one wahba_constraints two_vec quad_mobius gram_schmidt svd_rotation "
    "qcqp_rotation quaternion_to_matrix matrix_to_quaternion quaternion_to_su2 "
    "su2_to_quaternion geodesic_angle"
)
FIXED_SIZE = {
    **{
        f"rotations.{x}": "one rotation has a fixed size" for x in _ONE_ROTATION.split()
    },
    **dict.fromkeys(
        ("io.read_irp", "io.read_vrplib", "qp.DeepFlexQP"),
        "the row on files holds it to its stated limit",
    ),
    "optimizers.dto_weighted_loss": "it takes one number for each of a few losses",
}


def each(package, names, sizes, **fields):
    return [grown(f"{package}.{name}", sizes, **fields) for name in names.split()]


def call(name, fn, *, needs=None, instead=None, **data):
    return Large(name=name, fn=fn, data=data, needs=needs, instead=instead)


def sparse(entries, places, shape):
    return BCOO((entries, places), shape=shape)


def sparse_qp(entries, places, q):
    matrix = sparse(entries, places, (N, N))
    return qp.solve_qp(matrix, q, matrix, q, lb=-q)


def projection(raw):
    plane = sets.Equality(np.stack([np.ones(len(raw)), np.arange(len(raw))]), 1.0)
    return layers.ProjectionLayer([plane, sets.Box(0.0, 1.0)])(raw)


def cvxpy_layer(target):
    import cvxpy as cp

    x, given = cp.Variable(len(target)), cp.Parameter(len(target))
    objective = cp.Minimize(cp.sum_squares(x) - given @ x)
    problem = cp.Problem(objective, [cp.sum(x) == 1, x >= 0])
    return layers.CvxpyLayer(problem, [given], [x])(target)


def quadratic_programs():
    # A matrix of rows x rows would show.
    tall = {"P": array(10, 10), "G": array(100_000, 10)}
    vectors = {"q": array(10), "h": array(100_000)}
    return [
        call("qp.solve_qp:dense", qp.solve_qp, **tall, **vectors),
        call(
            "qp.solve_qp:sparse",
            sparse_qp,
            entries=array(3 * N),
            places=integers(3 * N, 2),
            q=array(N),
        ),
        call("qp.factor_qp", qp.factor_qp, **tall),
        call(
            "layers.QPLayer",
            lambda P, G, q, h: layers.QPLayer(P, G, h)(q),
            **tall,
            **vectors,
        ),
        call("layers.ProjectionLayer", projection, raw=array(50_000)),
        call("layers.CvxpyLayer", cvxpy_layer, target=array(5000)),
        call("qp.pac_bayes_bound", certificate, q=array(N, 1), key=KEY),
    ]


def certificate(q, key):
    noisy = qp.StochasticPolicy(qp.DeepFlexQP.pretrained(), 0.01)
    problems = {"P": jnp.ones((len(q), 1, 1)), "q": q, "lb": 0 * q}
    return qp.pac_bayes_bound(
        noisy, noisy, problems, key=key, unroll_length=1, num_samples=8
    )


def convex_sets():
    return [
        with_gradient(grown("sets.Equality", {4: N})),
        *each("sets", "Inequality SecondOrderCone Box Simplex", {4: N}),
        *each("sets", "L1Ball L2Ball LpBall Hypersimplex KSparsePolytope", {4: N}),
        *each("sets", "OrderedWeightBall Cardinality Knapsack Product", {4: N}),
        grown("sets.PartitionMatroid", {4: N, 2: M}),
        grown("sets.Ellipsoid", {4: M}),
        grown("sets.ConvexHull", {}, data={"points": array(N, 4)}),
        grown("sets.NuclearBall", {3: N}),
        *each("sets", "BirkhoffPolytope Spectraplex Fantope", {3: M}),
    ]


def on_bowl(name, **fields):
    return grown(f"solvers.{name}", {3: N}, **fields)


def long_fit(x0, **settings):
    return solvers.least_squares_lm(lambda x: jnp.sin(x) - x[::-1], x0, **settings)


def general_solvers():
    return [
        on_bowl(
            "regularized_newton",
            label="cholesky",
            static={"method": "cholesky"},
            instead='method="cg"',
        ),
        on_bowl("frank_wolfe"),
        on_bowl("primal_dual_descent"),
        with_gradient(on_bowl("primal_dual_descent"), instead="linear_solver"),
        with_gradient(on_bowl("regularized_newton")),
        on_bowl("gradient_normalized_smoothness"),
        call("solvers.least_squares_lm", long_fit, x0=array(N)),
        call(
            "solvers.least_squares_lm:primal",
            functools.partial(long_fit, method="primal"),
            x0=array(N),
            instead='method="cg"',
        ),
        grown("solvers.o2nc_minimize", {3: N}),
        grown("solvers.solve_bilevel", {3: N}),
        grown("solvers.probabilistic_coverage", {3: N}),
        grown("solvers.maximize_submodular", {5: N}),
        *each("solvers", "kkt_gap minimize_on_simplices", {4: N}),
        grown("solvers.solve_potential_game", {3: N}),
        grown("solvers.solve_zero_sum_game", {4: N}),
    ]


def many_rows(x0, rows):
    return control.solve_nlp(lambda x: x @ x, x0, ineq_fn=lambda x: rows @ x + 1)


def optimal_control():
    probes = 66 * 2 * N, "the test for a minimum tries 66 plans, of states and inputs"
    return [
        *each("control", "solve_nlp nlp_subproblem", {3: N}, instead="solve_ocp"),
        call("control.solve_nlp:rows", many_rows, x0=array(10), rows=array(N, 10)),
        grown("control.solve_ocp", {2: N}, needs=probes),
        grown(
            "control.safety_filter",
            {},
            static={"horizon": N},
            needs=probes,
        ),
        grown("control.shift_plan", {4: N + 1, 3: N}),
    ]


def on_sphere(x0, target):
    sphere, args = manifolds.Stiefel(N, 1), (target, 1.0)
    return manifolds.riemannian_minimize(weighted_distance, sphere, x0, args=args)


def kmeans(points, key):
    with jax.enable_x64(True):
        return manifolds.manifold_kmeans(points.astype(float), 2, key=key)


def on_manifolds():
    return [
        call(
            "manifolds.riemannian_minimize",
            on_sphere,
            x0=array(N, 1),
            target=array(N, 1),
        ),
        grown("manifolds.rim_projection", {6: N}),
        grown("manifolds.matrix_sensing", {40: N}),
        call("manifolds.manifold_kmeans", kmeans, points=array(N, 2), key=KEY),
        call(
            "manifolds.ratio_cut",
            functools.partial(manifolds.ratio_cut, n=N, k=2),
            edges=integers(3 * N, 2),
            weights=array(3 * N),
            key=KEY,
        ),
        grown("manifolds.rim_denoise", {4: M, 5: M}),
        call(
            "manifolds.Stiefel",
            manifolds.Stiefel(N, 2).retract,
            x=array(N, 2),
            v=array(N, 2),
        ),
    ]


def distributed_solvers():
    return [
        grown("distributed.ds_admm", {3: N}),
        grown("distributed.decentralized_gradient", {3: N}),
        grown("distributed.icgm", {4: N}, label="clients"),
        *each("distributed", "icgm federated_baseline estimate_similarity", {3: N}),
    ]


def dynamic_programs():
    return [
        grown("dp.minplus_matmul:auto", {5: N}),
        grown(
            "dp.minplus_matmul:jax",
            {5: M, 4: M, 3: M},
            needs=(M**3, "the sums, which XLA fuses into their minimum"),
        ),
        grown("dp.split:jax", {9: M, 7: M + 1, 6: M}),
        grown("dp.layered_dp:table", {3: N}),
        grown("dp.saa_estimate", {9: N}),
        grown("dp.saa_evaluate", {7: N}),
        grown(
            "dp.saa_simulate",
            {},
            static={"num_scenarios": N * M, "chunk_size": N},
            needs=(N, "one chunk of scenarios"),
        ),
        grown("dp.optimize_tour", {9: M, 7: M}),
        grown("dp.inventory_reinsertion", {5: N}),
        grown(
            "dp.optimize_inventory_routing",
            {4: M},
            data={"demands": array(M, 2, M)},
        ),
    ]


def conformal_prediction():
    return [
        grown("conformal.pinball_loss", {3: N}),
        grown("conformal.conformal_quantile", {9: N}),
        *each("conformal", "calibrate fit_quantiles fit_conformal", {12: N}),
        grown("conformal.calibrate_predictions", {12: N}),
        grown("conformal.efficiency_bound", {2: N}),
        grown(
            "conformal.recommend_split",
            {},
            static={"size": N},
            needs=(N, "a bound for each split"),
        ),
    ]


def model_editing():
    chunk = 1024 * 256**2, "1024 cells of the reference meet the image at once"
    image = {name: array(256, 256, 2) for name in ("features", "reference_features")}
    masks = {name: array(256, 256, dtype=bool) for name in ("region", "mask")}
    return [
        *each("editing", "interpolate average task_arithmetic ties_merge", {3: N}),
        *each("editing", "merge_curve branch_and_merge gradient_noise_trace", {3: N}),
        *each("editing", "effective_noise_scale learning_rate_for_noise_scale", {2: N}),
        grown("editing.match_weights", {3: M}, needs=(M * M, "a cost for each pair")),
        grown("editing.linear_cka", {4: N}, label="examples"),
        grown("editing.linear_cka", {2: N}, label="features"),
        grown(
            "editing.memit_update",
            {},
            data={"keys": array(N, 2), "residuals": array(N, 1)},
        ),
        grown("editing.region_masks", {3: M}),
        with_gradient(
            grown("editing.feature_match_score", {}, data=image | masks, needs=chunk)
        ),
        grown(
            "editing.pivot_loss",
            {},
            data={"image": array(M, M, 2), "mask": array(M, M)},
        ),
        grown("editing.coarse_pivot", {}, data={"draft": array(M, M, 2)}),
        grown("editing.pivotal_sample", {}, data={"start": array(256, 256, 2)}),
    ]


@functools.cache
def scattering():
    return objectives.JTFS(2**13, J=3, Q=(1, 1), J_fr=1, Q_fr=1, F=1)


def training_objectives():
    pairs = {"needs": (M * M, "a similarity for each pair in the batch")}
    nodes = N * 14**2, "each component has a weight at each node of the quadrature"
    axes = 128 * 5 * N, "the divergence takes 128 axes of each sample at once"
    sounds = {"x": array(2**13), "y": array(2**13)}
    return [
        *each("objectives", "clip_loss neuclip_objective", {4: M}, **pairs),
        grown("objectives.exact_log_normalizers", {4: M}, **pairs),
        grown("objectives.sogclr_loss", {4: M}, data={"indices": integers(M)}, **pairs),
        grown(
            "objectives.neuclip_loss",
            {},
            data={"a": array(M, 3), "b": array(M, 3)},
            **pairs,
        ),
        grown("objectives.ContrastiveTrainer", {4: M}, **pairs),
        grown("objectives.NormalizerNetwork", {4: N}),
        *each("objectives", "GaussianMixtureScore large_noise_threshold", {2: N}),
        *each("objectives", "population_score_loss fit_score", {3: N}, needs=nodes),
        grown("objectives.denoising_score_loss", {2: N}),
        with_gradient(grown("objectives.implicit_score_loss", {2: N}, needs=axes)),
        call("objectives.JTFS", lambda x: scattering()(x), x=sounds["x"]),
        call(
            "objectives.scrapl_loss",
            lambda x, y: objectives.scrapl_loss(scattering(), x, y, 3),
            **sounds,
        ),
        call(
            "objectives.jtfs_loss",
            lambda x, y: objectives.jtfs_loss(scattering(), x, y),
            **sounds,
        ),
        grown("objectives.multiscale_stft_loss", {16: N}),
        grown("objectives.theta_importance", {4: N}),
    ]


def compress_and_restore(tree):
    return optimizers.demo_decompress(optimizers.demo_compress(tree), tree)


def optimizers_and_their_tools():
    dense = {"optimizers.gauss_newton": 'method="cg"'}
    damped = cases()["optimizers.levenberg_marquardt"]
    return [
        *(
            one_update(case, instead=dense.get(case.name))
            for case in cases().values()
            if isinstance(case, Transformation)
        ),
        *(
            one_update(damped, label=x, settings={"method": x}, instead='method="cg"')
            for x in ("primal", "dual")
        ),
        grown("optimizers.demo_compress", {6: N}),
        call("optimizers.demo_decompress", compress_and_restore, tree=array(N, 8)),
        grown("optimizers.multi_value_and_grad", {3: N}),
        grown("optimizers.distillation_loss", {4: N}),
        grown("layers.FeatureProjector", {2: N}),
        grown("optimizers.empirical_ntk", {3: N}),
        grown("optimizers.mode_errors", {3: M}),
        grown("optimizers.frequency_errors", {5: N}),
    ]


def language_models():
    model = jax.eval_shape(
        lambda: pretrained.random_language_model(
            max_length=2 * M, key=jax.random.key(0)
        )
    )
    text = {"model": model, "tokens": integers(M), "mask": array(M, dtype=bool)}
    attention = M * M, "attention has a score for each pair of tokens"
    return each("pretrained", "log_probs generate", {}, data=text, needs=attention)


def reinforcement_learning():
    long = {2: M, 3: M}
    return [
        *each("rl", "token_log_probs sequence_log_probs", {3: M, 4: N}),
        *each("rl", "group_advantages gae clipped_policy_loss dpo_loss", long),
        *each("rl", "simpo_loss uni_dpo_loss dar_loss update_kl_weight", long),
        *each("rl", "dual_kl_objective dual_kl_optimal_policy gpo_loss", {3: N}),
        *each("rl", "gvpo_advantages gvpo_loss grpo_loss", long),
        grown("rl.gradient_features", {3: N}, static={"dim": 1024}),
        *each("rl", "active_dpo_init active_dpo_select", {2: N}),
        grown("rl.train_dar", {2: N}),
        grown("rl.train_dpo", {3: N}),
        grown("rl.train_gvpo", {2: N}),
        grown(
            "rl.evaluate_learner",
            {},
            static={"num_episodes": N},
            needs=(N, "a state for each episode"),
        ),
        grown(
            "rl.train_gpo",
            {},
            static={"num_envs": N},
            needs=(N, "a state for each environment"),
        ),
    ]


def one_round(f, searcher_fn):
    def fn(table, key):
        return search.maximize(f, searcher_fn(), num_steps=1, key=key, args=(table,))

    return fn


def searches():
    budget = {"max_evaluations": 2**14, "batch_size": 4}
    history = 2**14, "the record of all evaluations"
    data = {"table": array(3), "key": KEY}
    few = {"cells": 2, "num_features": 3, "num_emitters": 1, "emitter_size": 4}

    def genbo():
        return search.GenBO(search.MeanFieldCategorical(2, 3), **budget)

    def sprig():
        return search.Sprig(3, population_size=4, max_length=2, **budget)

    def autoqd(x0, table, key, **settings):
        searcher = search.AutoQD(x0, step_dim=1, **few, **settings)
        return one_round(rollout, lambda: searcher)(table, key)

    return [
        call("search.GenBO", one_round(look_up, genbo), needs=history, **data),
        call("search.Sprig", one_round(look_up, sprig), needs=history, **data),
        call("search.AutoQD", autoqd, x0=array(N), **data),
        call(
            "search.AutoQD:full",
            functools.partial(autoqd, covariance="full"),
            x0=array(N),
            instead='covariance="diagonal"',
            **data,
        ),
        grown("search.fit_prior", {5: N}),
        grown("search.sparse_eval", {5: N}),
        grown(
            "search.kendall_tau", {6: N}, needs=(256 * N, "256 rows of pairs at once")
        ),
        grown("search.sparse_eval", {8: N}, label="models"),
    ]


def optimal_transport():
    index = 4 * 2**24, "an index of two levels on n points has room for 4 n^1.5 entries"
    return [
        *each("transport", "c_transform poisson_neumann", {3: M, 4: M}),
        grown("transport.pushforward", {5: N}),
        *each("transport", "sobolev_barycenter grid_wasserstein", {6: N}),
        grown("transport.proxy_distance", {5: 2**16}, needs=index),
        grown("transport.wp_transport", {4: 2**15, 3: 2**15}, needs=index),
        grown(
            "transport.exact_wp", {4: M, 3: M}, needs=(M * M, "a cost for each pair")
        ),
        grown("transport.exact_wp", {4: N, 3: N}, label="huge", instead="wp_transport"),
    ]


def rotation_fits():
    def head(features, key):
        return rotations.RotationHead(N, key=jax.random.wrap_key_data(key))(features)

    return [
        *each("rotations", "wahba robust_wahba", {6: N}),
        call("rotations.RotationHead", head, features=array(N), key=KEY),
    ]


ENTRIES = [
    *quadratic_programs(),
    *convex_sets(),
    *general_solvers(),
    *optimal_control(),
    *on_manifolds(),
    *distributed_solvers(),
    *dynamic_programs(),
    *conformal_prediction(),
    *model_editing(),
    *training_objectives(),
    *optimizers_and_their_tools(),
    *language_models(),
    *reinforcement_learning(),
    *searches(),
    *optimal_transport(),
    *rotation_fits(),
]
