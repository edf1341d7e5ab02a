"""Training objectives: contrastive, perceptual and score-matching losses."""

from jaxopt_suite.objectives._neuclip._method import (
    NeuCLIPState,
    NormalizerNetwork,
    clip_loss,
    exact_log_normalizers,
    neuclip_init,
    neuclip_loss,
    neuclip_objective,
    sogclr_loss,
)
from jaxopt_suite.objectives._neuclip._trainer import (
    ContrastiveState,
    ContrastiveTrainer,
)
from jaxopt_suite.objectives._score_matching import (
    GaussianMixtureScore,
    ScoreSolution,
    denoising_score_loss,
    fit_score,
    implicit_score_loss,
    large_noise_threshold,
    population_score_loss,
)
from jaxopt_suite.objectives._scrapl._method import (
    jtfs_loss,
    multiscale_stft_loss,
    scrapl_loss,
    theta_importance,
)
from jaxopt_suite.objectives._scrapl._scattering import JTFS

__all__ = [
    "JTFS",
    "ContrastiveState",
    "ContrastiveTrainer",
    "GaussianMixtureScore",
    "NeuCLIPState",
    "NormalizerNetwork",
    "ScoreSolution",
    "clip_loss",
    "denoising_score_loss",
    "exact_log_normalizers",
    "fit_score",
    "implicit_score_loss",
    "jtfs_loss",
    "large_noise_threshold",
    "multiscale_stft_loss",
    "neuclip_init",
    "neuclip_loss",
    "neuclip_objective",
    "population_score_loss",
    "scrapl_loss",
    "sogclr_loss",
    "theta_importance",
]
