"""Policy optimization: from preferences, from rewards, and with a privileged guide."""

from jaxopt_suite.rl._active_dpo import (
    ActiveDPOState,
    active_dpo_init,
    active_dpo_select,
    gradient_features,
    train_active_dpo,
)
from jaxopt_suite.rl._dar import (
    dar_loss,
    dual_kl_objective,
    dual_kl_optimal_policy,
    train_dar,
)
from jaxopt_suite.rl._dpo_trainer import train_dpo
from jaxopt_suite.rl._gpo._method import gpo_loss, train_gpo, update_kl_weight
from jaxopt_suite.rl._gpo._policy import Environment, GuidedPolicy, evaluate_learner
from jaxopt_suite.rl._gvpo import grpo_loss, gvpo_advantages, gvpo_loss, steps_to_tokens
from jaxopt_suite.rl._gvpo_trainer import AgentEnvironment, train_gvpo
from jaxopt_suite.rl._log_probs import sequence_log_probs, token_log_probs
from jaxopt_suite.rl._ppo import clipped_policy_loss, gae, group_advantages
from jaxopt_suite.rl._token_pairs import TokenPairs
from jaxopt_suite.rl._uni_dpo import dpo_loss, simpo_loss, uni_dpo_loss

__all__ = [
    "ActiveDPOState",
    "AgentEnvironment",
    "Environment",
    "GuidedPolicy",
    "TokenPairs",
    "active_dpo_init",
    "active_dpo_select",
    "clipped_policy_loss",
    "dar_loss",
    "dpo_loss",
    "dual_kl_objective",
    "dual_kl_optimal_policy",
    "evaluate_learner",
    "gae",
    "gpo_loss",
    "gradient_features",
    "group_advantages",
    "grpo_loss",
    "gvpo_advantages",
    "gvpo_loss",
    "sequence_log_probs",
    "simpo_loss",
    "steps_to_tokens",
    "token_log_probs",
    "train_active_dpo",
    "train_dar",
    "train_dpo",
    "train_gpo",
    "train_gvpo",
    "uni_dpo_loss",
    "update_kl_weight",
]
