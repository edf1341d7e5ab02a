"""Training objectives: contrastive, perceptual and score-matching losses."""

from jaxopt_suite.objectives._audio_losses import (
    jtfs_loss,
    multiscale_stft_loss,
    scrapl_loss,
)
from jaxopt_suite.objectives._contrastive import (
    clip_loss,
    exact_log_normalizers,
    sogclr_loss,
)
from jaxopt_suite.objectives._contrastive_trainer import (
    ContrastiveState,
    ContrastiveTrainer,
)
from jaxopt_suite.objectives._mixture import GaussianMixtureScore, population_score_loss
from jaxopt_suite.objectives._neuclip import (
    NeuCLIPState,
    NormalizerNetwork,
    neuclip_init,
    neuclip_loss,
    neuclip_objective,
)
from jaxopt_suite.objectives._path_importance import theta_importance
from jaxopt_suite.objectives._scattering import JTFS
from jaxopt_suite.objectives._score_descent import (
    ScoreSolution,
    fit_score,
    large_noise_threshold,
)
from jaxopt_suite.objectives._score_losses import (
    denoising_score_loss,
    implicit_score_loss,
)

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
