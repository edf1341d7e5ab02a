"""Optax transformations: complete optimizers, and the pieces to chain."""

from jaxopt_suite.optimizers._cautious_decay import (
    adamw_cwd,
    add_cautious_decayed_weights,
    cautious_decay_share,
    lion_cwd,
    muon_cwd,
    sgd_cwd,
    with_cautious_weight_decay,
)
from jaxopt_suite.optimizers._common import state_bytes
from jaxopt_suite.optimizers._demo import demo, scale_by_demo
from jaxopt_suite.optimizers._demo_payload import (
    DemoPayload,
    demo_compress,
    demo_decompress,
    demo_payload_bytes,
)
from jaxopt_suite.optimizers._dto._losses import distillation_loss, multi_value_and_grad
from jaxopt_suite.optimizers._dto._method import (
    dto_amortized,
    dto_kd,
    dto_weighted_loss,
    scale_by_dto,
)
from jaxopt_suite.optimizers._frank_wolfe import frank_wolfe, scale_by_frank_wolfe
from jaxopt_suite.optimizers._gauss_newton import (
    empirical_ntk,
    frequency_errors,
    gauss_newton,
    levenberg_marquardt,
    mode_errors,
    scale_by_gauss_newton,
)
from jaxopt_suite.optimizers._layout import Layout
from jaxopt_suite.optimizers._o2nc import (
    derandomized_o2nc,
    restarted_sgdm,
    scale_by_o2nc,
)
from jaxopt_suite.optimizers._regret_matching import (
    regret_matching,
    scale_by_regret_matching,
)
from jaxopt_suite.optimizers._report import print_layout
from jaxopt_suite.optimizers._riemannian import riemannian_sgd, scale_by_retraction
from jaxopt_suite.optimizers._scrapl import scale_by_p_adam, scale_by_p_saga, scrapl
from jaxopt_suite.optimizers._sobolev import scale_by_sobolev
from jaxopt_suite.optimizers._switch import switch_optimizer
from jaxopt_suite.optimizers._trion import (
    dct_adamw,
    scale_by_dct_adam,
    scale_by_trion,
    trion,
)

__all__ = [
    "DemoPayload",
    "Layout",
    "adamw_cwd",
    "add_cautious_decayed_weights",
    "cautious_decay_share",
    "dct_adamw",
    "demo",
    "demo_compress",
    "demo_decompress",
    "demo_payload_bytes",
    "derandomized_o2nc",
    "distillation_loss",
    "dto_amortized",
    "dto_kd",
    "dto_weighted_loss",
    "empirical_ntk",
    "frank_wolfe",
    "frequency_errors",
    "gauss_newton",
    "levenberg_marquardt",
    "lion_cwd",
    "mode_errors",
    "multi_value_and_grad",
    "muon_cwd",
    "print_layout",
    "regret_matching",
    "restarted_sgdm",
    "riemannian_sgd",
    "scale_by_dct_adam",
    "scale_by_demo",
    "scale_by_dto",
    "scale_by_frank_wolfe",
    "scale_by_gauss_newton",
    "scale_by_o2nc",
    "scale_by_p_adam",
    "scale_by_p_saga",
    "scale_by_regret_matching",
    "scale_by_retraction",
    "scale_by_sobolev",
    "scale_by_trion",
    "scrapl",
    "sgd_cwd",
    "state_bytes",
    "switch_optimizer",
    "trion",
    "with_cautious_weight_decay",
]
