"""Training objectives: contrastive, perceptual and score-matching losses."""

from jaxopt_suite.objectives._contrastive import (
    clip_loss,
    exact_log_normalizers,
    sogclr_loss,
)
from jaxopt_suite.objectives._contrastive_trainer import (
    ContrastiveState,
    ContrastiveTrainer,
)
from jaxopt_suite.objectives._mixture import (
    GaussianMixtureScore,
    denoising_score_loss,
    implicit_score_loss,
    population_score_loss,
)
from jaxopt_suite.objectives._neuclip import (
    NeuCLIPState,
    NormalizerNetwork,
    neuclip_init,
    neuclip_loss,
    neuclip_objective,
)
from jaxopt_suite.objectives._score_descent import (
    ScoreSolution,
    fit_score,
    large_noise_threshold,
    mixture_start,
)

__all__ = [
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
    "large_noise_threshold",
    "mixture_start",
    "neuclip_init",
    "neuclip_loss",
    "neuclip_objective",
    "population_score_loss",
    "sogclr_loss",
]
