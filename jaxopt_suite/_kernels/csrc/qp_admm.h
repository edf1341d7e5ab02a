// The FlexQP ADMM: the counterpart of qp/_flexqp.py.
#pragma once

#include "qp_conclusion.h"

namespace jaxopt_suite::qp {

class Admm {
 public:
  Admm(Arena& arena, Problem& problem, Conclusion& conclusion)
      : p_(problem), form_(problem.form), conclusion_(conclusion), n_(p_.n), m_(p_.m),
        x_(arena.take(n_)), dx_(arena.take(n_)), slope_(arena.take(n_)), y_(arena.take(m_)),
        dy_(arena.take(m_)), z_(arena.take(m_)), rows_(arena.take(m_)), rho_(arena.take(m_)),
        work_(arena.take(m_)), states_(arena.take<int32_t>(m_)), trial_(arena, n_, m_) {}

  // Starts from `best`.
  Status run(Point& best, Budget& budget) {
    copy(x_, best.x, n_), copy(y_, best.y, m_), copy(rows_, best.rows, m_);
    for (int64_t i = 0; i < m_; ++i) {
      const bool saturated = std::abs(y_[i]) >= p_.penalty[i];
      z_[i] = saturated ? rows_[i] : clip(rows_[i], p_.lower[i], p_.upper[i]);
    }
    const int32_t first = budget.steps;
    double rho = 1, radius = c_.first_radius;
    const int32_t wait = c_.first_review;
    for (int32_t review = wait;; review += std::clamp(review / 2, wait, 10 * wait)) {
      factor(rho);
      bool passed = false;
      while (!passed && budget.steps - first < review) {
        if (budget.spent()) return kMaxSteps;
        if (form_.iterated_enough()) return kStalled;
        copy(dx_, x_, n_), copy(dy_, y_, m_);
        for (int k = 0; k < c_.check_every && !budget.spent(); ++k, ++budget.steps) step();
        for (int64_t j = 0; j < n_; ++j) dx_[j] = x_[j] - dx_[j];
        for (int64_t i = 0; i < m_; ++i) dy_[i] = y_[i] - dy_[i];
        copy(trial_.x, x_, n_), copy(trial_.y, y_, m_);
        p_.measure(trial_);
        if (trial_.merit() == kInf) return kStalled;
        passed = trial_.error() <= 1, std::copy_n(trial_.states, m_, states_);
        if (trial_.beats(best)) std::swap(best, trial_);
        const Status status = passed ? kRunning : conclusion_.from_step(dx_, dy_, radius, best);
        if (status != kRunning) return status;
      }
      if (best.passes() && !p_.exact) return kSolved;
      // With conjugate gradients, a round costs as much as hundreds of steps.
      const int rounds = c_.few_rounds + (form_.iterates() ? 0 : review / c_.steps_for_a_round);
      const bool due = !form_.iterates() || passed || (p_.exact && best.merit() <= c_.polish_merit);
      const Status status = !due ? kRunning : conclusion_.from_point(x_, y_, states_, rounds, best);
      if (status != kRunning) return status;

      form_.hvp(x_, slope_), zero(dx_, n_), form_.add_vjp(y_, dx_);
      const double terms = std::max({largest(slope_, n_), largest(dx_, n_), largest(p_.q, n_)});
      for (int64_t j = 0; j < n_; ++j) slope_[j] += dx_[j] + p_.q[j];
      for (int64_t i = 0; i < m_; ++i) work_[i] = rows_[i] - z_[i];
      const double primal = largest(work_, m_) / (largest(rows_, m_) + c_.negligible);
      const double dual = largest(slope_, n_) / (terms + c_.negligible);
      const double ratio = std::sqrt((primal + c_.negligible) / (dual + c_.negligible));
      const double limit = std::pow(c_.step_range, 0.75);
      rho = clip(rho * clip(ratio, 1 / c_.rho_change, c_.rho_change), 1 / limit, limit);
    }
  }

 private:
  void factor(double rho) {
    for (int64_t i = 0; i < m_; ++i) {
      const bool free = p_.lower[i] == -kInf && p_.upper[i] == kInf;
      rho_[i] = rho * (p_.equality(i) ? (form_.iterates() ? c_.iterative_equality_rho : c_.equality_rho)
                       : free         ? c_.free_rho
                                      : 1);
    }
    form_.factor(c_.proximal, rho_);
  }

  void step() {
    for (int64_t i = 0; i < m_; ++i) work_[i] = y_[i] + rho_[i] * (rows_[i] - z_[i]);
    form_.hvp(x_, slope_);
    for (int64_t j = 0; j < n_; ++j) slope_[j] += p_.q[j];
    form_.solve(slope_, work_);
    for (int64_t j = 0; j < n_; ++j) x_[j] -= slope_[j];
    form_.jvp(x_, rows_);
    for (int64_t i = 0; i < m_; ++i) {
      const double relaxed = z_[i] + c_.relaxation * (rows_[i] - z_[i]);
      const double updated =
          clip(p_.multiplier_update(i, relaxed, y_[i], rho_[i]), -p_.penalty[i], p_.penalty[i]);
      z_[i] = relaxed + (y_[i] - updated) / rho_[i];
      y_[i] = updated;
    }
  }

  Problem& p_;
  Matrices& form_;
  const Constants& c_ = form_.constants;
  Conclusion& conclusion_;
  const int64_t n_, m_;
  double *x_, *dx_, *slope_, *y_, *dy_, *z_, *rows_, *rho_, *work_;
  int32_t* states_;
  Point trial_;
};

}  // namespace jaxopt_suite::qp
