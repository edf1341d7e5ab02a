"""Trains a stochastic policy on its PAC-Bayes bound, and checks it on new problems."""

import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from _families import sample

from jaxopt_suite import qp

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def experiment(name: str, *, quick: bool = False) -> tuple[qp.Certificate, np.ndarray]:
    """Returns the certificate, and the mean loss of each step on fresh problems."""
    problems, key = sample(name, 300 if quick else 1500, seed=0), jax.random.key(0)
    if quick:
        policy = qp.StochasticPolicy(qp.DeepFlexQP.pretrained(), 0.003)
        certificate = qp.pac_bayes_bound(policy, policy, problems, key=key)
    else:
        policy, certificate = qp.train_certified_policy(
            problems, key=key, prior_steps=300, num_steps=100, progress=True
        )
    fresh = sample(name, len(problems["q"]), seed=1)
    checked = qp.pac_bayes_bound(policy, policy, fresh, key=jax.random.key(1))
    return certificate, np.asarray(checked.losses)


def main() -> None:
    parser = command_line(__doc__)
    jax.config.update("jax_enable_x64", True)
    certificate, fresh = experiment("random", quick=parser.parse_args().quick)
    print(f"bound on the loss {certificate.bound:.4f}, fresh problems {fresh[-1]:.4f}")
    print(f"divergence from the prior {certificate.divergence:.2f}")
    print(f"steps certified for an error of 1e-4: {certificate.budget(1e-4)}")

    figure, ax = plt.subplots(layout="constrained")
    steps = np.arange(1, len(fresh) + 1)
    ax.semilogy(steps, certificate.errors, label="certified")
    ax.semilogy(steps, certificate.floor ** (1 - fresh), label="fresh problems")
    ax.set(xlabel="ADMM steps", ylabel="geometric mean of the error")
    ax.legend()
    save_figure("certificate", figure)


if __name__ == "__main__":
    main()
