"""Uni-DPO, and its baselines DPO and SimPO: losses on a chosen and a rejected answer.

"Uni-DPO: A Unified Paradigm for Dynamic Preference Optimization of LLMs", arXiv
2506.10054.

With the mean log-probabilities w and r of the two answers, and a judge's scores s,

    w_qual = sigmoid(eta (s_w - s_r)),
    w_perf = sigmoid(tau_ref - beta (w - r))^gamma,
    loss = w_qual w_perf DPO(w, r) - nll_weight [w < w_ref and s_w >= tau_good] w.

That is `_uni_dpo_loss`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite.rl._common import floats_alike, setting, threshold


@jax.jit
def _uni_dpo_loss(
    arrays: list[Array],
    beta: Array,
    eta: Array,
    tau_ref: Array,
    gamma: Array,
    nll_weight: Array,
    tau_good: Array,
) -> tuple[Array, dict[str, Array]]:
    w, r, ref_w, ref_r, *scores = arrays
    ref_w, ref_r = lax.stop_gradient((ref_w, ref_r))
    w_qual, gate = jnp.ones_like(w), (ref_w > w).astype(w.dtype)
    if scores:
        s_w, s_r = scores
        w_qual = jax.nn.sigmoid(eta * (s_w - s_r))
        gate *= jnp.heaviside(lax.stop_gradient(s_w - tau_good), 1)
    # The power itself has an infinite derivative where its base rounds to 0.
    w_perf = jnp.exp(gamma * jax.nn.log_sigmoid(tau_ref - beta * (w - r)))
    loss = w_qual * w_perf * dpo_loss(w, r, ref_w, ref_r, beta=beta)
    aux = {
        "w_qual": w_qual,
        "w_perf": w_perf,
        "gate": gate,
        "reward_chosen": beta * (w - ref_w),
        "reward_rejected": beta * (r - ref_r),
    }
    return loss - nll_weight * gate * w, lax.stop_gradient(aux)


def uni_dpo_loss(
    chosen: ArrayLike,
    rejected: ArrayLike,
    ref_chosen: ArrayLike,
    ref_rejected: ArrayLike,
    score_chosen: ArrayLike | None = None,
    score_rejected: ArrayLike | None = None,
    *,
    beta: ArrayLike = 2.0,
    eta: ArrayLike = 0.7,
    tau_ref: ArrayLike = 0.8,
    gamma: ArrayLike = 3.0,
    nll_weight: ArrayLike = 1e-3,
    tau_good: ArrayLike = 3.2,
) -> tuple[Array, dict[str, Array]]:
    """Returns DPO's loss, weighted towards clear pairs that are not yet fitted.

    From "Uni-DPO: A Unified Paradigm for Dynamic Preference Optimization of LLMs"::

        w_qual = sigmoid(eta * (score_chosen - score_rejected))
        w_perf = sigmoid(tau_ref - beta * (chosen - rejected)) ** gamma
        gate   = (ref_chosen > chosen) & (score_chosen >= tau_good)
        loss   = w_qual * w_perf * dpo_loss - nll_weight * gate * chosen

    The gradient flows through `w_perf`. **All log-probabilities are means over the
    answer's tokens.** `eta` and `tau_good` depend on the scale of the scores.

    Args:
        chosen: The policy's mean log-probability of the chosen answer, of any shape.
        rejected: The same of the rejected answer.
        ref_chosen: `chosen` under the reference policy. It gets no gradient.
        ref_rejected: `rejected` under the reference policy. It gets no gradient.
        score_chosen: A judge's score. Without scores `w_qual` is 1, and every chosen
            answer counts as good.
        score_rejected: The same of the rejected answer.
        beta: Scales the log-probabilities into rewards.
        eta: How sharply a gap in the scores raises the weight.
        tau_ref: The gap in reward at which a pair counts as half fitted.
        gamma: How sharply a fitted pair loses its weight.
        nll_weight: The weight of the likelihood term.
        tau_good: The least score of an answer whose likelihood is defended.

    Returns:
        The loss of each pair, and a dict of `w_qual`, `w_perf`, `gate`, `reward_chosen`
        and `reward_rejected` for each pair, without gradients.

    Examples:
        >>> from jaxopt_suite import rl
        >>> loss, aux = rl.uni_dpo_loss(-1.0, -1.5, -0.9, -1.2, 4.5, 2.0)
        >>> round(float(loss), 5), float(aux["gate"])
        (0.04087, 1.0)
    """
    if (score_chosen is None) != (score_rejected is None):
        raise ValueError(
            "score_chosen and score_rejected must come together, got one of them."
        )
    scores = {"score_chosen": score_chosen, "score_rejected": score_rejected}
    arrays = floats_alike(
        chosen=chosen,
        rejected=rejected,
        ref_chosen=ref_chosen,
        ref_rejected=ref_rejected,
        **({} if score_chosen is None else scores),
    )
    dtype = arrays[0].dtype
    return _uni_dpo_loss(
        arrays,
        setting("beta", beta, dtype, ends="()"),
        setting("eta", eta, dtype),
        threshold("tau_ref", tau_ref, dtype),
        setting("gamma", gamma, dtype),
        setting("nll_weight", nll_weight, dtype),
        threshold("tau_good", tau_good, dtype),
    )


def dpo_loss(
    chosen: ArrayLike,
    rejected: ArrayLike,
    ref_chosen: ArrayLike,
    ref_rejected: ArrayLike,
    *,
    beta: ArrayLike = 0.1,
) -> Array:
    """Returns `-log sigmoid(beta * margin)` for each pair.

    The margin is `(chosen - rejected) - (ref_chosen - ref_rejected)`. From "Direct
    Preference Optimization: Your Language Model is Secretly a Reward Model".

    Args:
        chosen: The policy's log-probability of the chosen answer, summed over tokens.
        rejected: The same of the rejected answer.
        ref_chosen: `chosen` under the reference policy. It gets no gradient.
        ref_rejected: `rejected` under the reference policy. It gets no gradient.
        beta: The strength of the tie to the reference.

    Examples:
        >>> from jaxopt_suite import rl
        >>> round(float(rl.dpo_loss(-10.0, -20.0, -15.0, -15.0)), 4)
        0.3133
    """
    w, r, ref_w, ref_r = floats_alike(
        chosen=chosen,
        rejected=rejected,
        ref_chosen=ref_chosen,
        ref_rejected=ref_rejected,
    )
    beta = setting("beta", beta, w.dtype, ends="()")
    margin = (w - lax.stop_gradient(ref_w)) - (r - lax.stop_gradient(ref_r))
    return -jax.nn.log_sigmoid(beta * margin)


def simpo_loss(
    chosen: ArrayLike,
    rejected: ArrayLike,
    *,
    beta: ArrayLike = 2.0,
    margin: ArrayLike = 1.0,
) -> Array:
    """Returns `-log sigmoid(beta * (chosen - rejected) - margin)` for each pair.

    From "SimPO: Simple Preference Optimization with a Reference-Free Reward".

    Args:
        chosen: The policy's log-probability of the chosen answer, as a token mean.
        rejected: The same of the rejected answer.
        beta: Scales the log-probabilities into rewards.
        margin: The gap in reward to aim for.

    Examples:
        >>> from jaxopt_suite import rl
        >>> round(float(rl.simpo_loss(-1.0, -1.5)), 4)
        0.6931
    """
    w, r = floats_alike(chosen=chosen, rejected=rejected)
    beta = setting("beta", beta, w.dtype, ends="()")
    return -jax.nn.log_sigmoid(beta * (w - r) - threshold("margin", margin, w.dtype))
