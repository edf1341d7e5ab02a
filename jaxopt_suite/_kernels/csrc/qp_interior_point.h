// Mehrotra's method with elastic rows: the counterpart of qp/_interior_point.py.
#pragma once

#include "qp_conclusion.h"

namespace jaxopt_suite::qp {

class InteriorPoint {
 public:
  InteriorPoint(Arena& arena, Problem& problem, Conclusion& conclusion)
      : p_(problem), form_(problem.form), conclusion_(conclusion), n_(p_.n), m_(p_.m),
        sides_(arena.take<Side>(2 * m_)), x_(arena.take(n_)), dx_(arena.take(n_)),
        dual_(arena.take(n_)), work_(arena.take(n_)), y_(arena.take(m_)), dy_(arena.take(m_)),
        rows_(arena.take(m_)), weights_(arena.take(m_)), guess_x_(arena.take(n_)),
        guess_y_(arena.take(m_)), states_(arena.take<int32_t>(m_)),
        guess_(arena.take<int32_t>(m_)), trial_(arena, n_, m_) {}

  // A start that is too small for the solution jams, so a stall far from it tries a larger one.
  Status run(Point& best, Budget& budget) {
    const Status status = run_from(1, best, budget);
    if (status != kStalled || best.merit() <= c_.polish_merit) return status;
    return run_from(c_.large_start, best, budget);
  }

 private:
  static constexpr int kSolves = 3;  // for each direction: one, and its refinements

  Status run_from(double least_slack, Point& best, Budget& budget) {
    begin(least_slack);
    double records[3] = {kInf, kInf, kInf}, least_merit = kInf, radius = c_.first_radius;
    bool tried = false;  // whether the guessed states have been polished
    for (int step = 1, waited = 0;; ++step) {
      if (budget.spent()) return kMaxSteps;
      ++budget.steps, ++waited;
      advance();
      copy(trial_.x, x_, n_), copy(trial_.y, y_, m_);
      p_.measure(trial_);
      const double merit = trial_.merit();
      if (trial_.errors[kPrimal] > 1 && trial_.relative[kPrimal] > 1e3 * kEps && delta_limits_progress()) {
        dual_regularization_ = std::max(dual_regularization_ / 10, 100 * kEps);
      }
      // Progress is a new low in a residual that still fails.
      for (int k = 0; k < 3; ++k) {
        if (trial_.errors[k] > 1 && trial_.relative[k] < c_.progress * records[k]) {
          records[k] = trial_.relative[k], waited = 0;
        }
      }
      const bool passed = trial_.error() <= 1, steady = std::equal(states_, states_ + m_, guess_);
      if (passed || merit <= std::max(least_merit, c_.polish_merit)) {
        copy(guess_x_, trial_.x, n_), copy(guess_y_, trial_.y, m_);
        std::copy_n(passed ? trial_.states : states_, m_, guess_);
        least_merit = std::min(merit, least_merit), tried &= steady;
      }
      if (trial_.beats(best)) std::swap(best, trial_);

      const bool stalled = merit == kInf || waited >= c_.patience || step >= c_.interior_steps;
      // Without atol an interior point passes late, as every inactive row has a multiplier.
      const bool early = p_.atol == 0 && merit <= c_.polish_merit && steady && !tried;
      Status status = passed || merit == kInf ? kRunning : conclusion_.from_step(dx_, dy_, radius, best);
      if (status == kRunning && (passed || stalled || early) && least_merit < kInf) {
        const int rounds = stalled ? c_.most_rounds : c_.few_rounds;
        status = stalled && best.error() <= 1
                     ? conclusion_.from_point(best.x, best.y, best.states, rounds, best)
                     : conclusion_.from_point(guess_x_, guess_y_, guess_, rounds, best);
        tried = true;
      }
      if (status != kRunning || stalled) return status != kRunning ? status : kStalled;
    }
  }

  // sign * row + slack - excess = limit, and w = penalty - z pairs with the excess.
  // A hard equality has only z, which is free.
  struct Side {
    int64_t row;
    double sign, limit;
    bool paired, soft;
    double slack, z, excess, w, weight, primal;
    double d_slack, dz, d_excess, slack_change, excess_change;
  };

  Side* end() const { return sides_ + count_; }

  void begin(double least) {
    count_ = pairs_ = 0, dual_regularization_ = kDualRegularization;
    double penalty = 0;
    for (int64_t i = 0; i < m_; ++i) {
      const bool soft = p_.penalty[i] < kInf, paired = soft || p_.lower[i] != p_.upper[i];
      const int64_t before = count_;
      for (const double sign : {1.0, -1.0}) {
        const double limit = sign > 0 ? p_.upper[i] : -p_.lower[i];
        if (limit == kInf || (!paired && sign < 0)) continue;
        sides_[count_++] = {i, sign, limit, paired, soft, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0};
        pairs_ += paired + soft;
        if (soft) penalty = std::max(penalty, p_.penalty[i]);
      }
      weights_[i] = count_ > before;
      rows_[i] = clip(0, p_.lower[i], p_.upper[i]);
    }
    form_.factor(c_.start_shift, weights_);
    for (int64_t j = 0; j < n_; ++j) x_[j] = -p_.q[j];
    form_.add_vjp(rows_, x_);
    form_.solve(x_);
    form_.jvp(x_, rows_);
    for (Side* s = sides_; s != end(); ++s) {
      least = std::max(least, 1 + s->sign * rows_[s->row] - s->limit);
    }
    const double product = least * std::sqrt(1 + penalty);
    zero(y_, m_);
    for (Side* s = sides_; s != end(); ++s) {
      if (!s->paired) continue;
      const double slack = std::max(s->limit - s->sign * rows_[s->row], least);
      s->z = std::min(product / slack, p_.penalty[s->row] / 2);
      s->slack = product / s->z;
      if (s->soft) s->w = p_.penalty[s->row] - s->z, s->excess = product / s->w;
      y_[s->row] += s->sign * s->z;
    }
  }

  // The Newton direction for the sides' wanted changes of product, and the two lengths.
  void direction(int solves) {
    zero(dx_, n_);
    for (Side* s = sides_; s != end(); ++s) {
      const double shift = s->paired ? s->slack_change / s->z - s->excess_change / s->w : 0;
      s->dz = s->weight * (s->primal + shift);
    }
    for (int pass = 0;; ++pass) {
      zero(dy_, m_);
      for (Side* s = sides_; s != end(); ++s) dy_[s->row] += s->sign * s->dz;
      if (pass == solves) break;
      if (pass) form_.hvp(dx_, work_);
      for (int64_t j = 0; j < n_; ++j) work_[j] = dual_[j] + (pass ? work_[j] : 0);
      form_.add_vjp(dy_, work_);
      if (pass && largest(work_, n_) <= 1e-3 * largest(dual_, n_)) break;
      form_.solve(work_);
      form_.jvp(work_, rows_);
      for (int64_t j = 0; j < n_; ++j) dx_[j] -= work_[j];
      for (Side* s = sides_; s != end(); ++s) s->dz -= s->weight * s->sign * rows_[s->row];
    }
    const double fraction = c_.fraction_to_boundary;
    double primal = fraction, dual = fraction;
    for (Side* s = sides_; s != end(); ++s) {
      if (!s->paired) continue;
      s->d_slack = (s->slack_change - s->slack * s->dz) / s->z;
      primal = std::max(primal, -s->d_slack / s->slack), dual = std::max(dual, -s->dz / s->z);
      if (!s->soft) continue;
      s->d_excess = (s->excess_change + s->excess * s->dz) / s->w;
      primal = std::max(primal, -s->d_excess / s->excess), dual = std::max(dual, s->dz / s->w);
    }
    primal_length_ = fraction / primal, dual_length_ = fraction / dual;
  }

  // Tapia's indicator: the predictor step takes whichever of a pair will vanish to about 0.
  void guess_states() {
    std::fill_n(states_, m_, 0);
    for (Side* s = sides_; s != end(); ++s) {
      const int32_t side = s->sign;
      if (s->paired && side * y_[s->row] < 0) continue;
      if (s->soft && s->dz > s->w / 2) states_[s->row] = side * kSaturated;
      else if (p_.equality(s->row)) states_[s->row] = kActive;
      else if (s->dz > -s->z / 2) states_[s->row] = side * kActive;
    }
  }

  void advance() {
    form_.jvp(x_, rows_);
    form_.hvp(x_, dual_);
    for (int64_t j = 0; j < n_; ++j) dual_[j] += p_.q[j];
    form_.add_vjp(y_, dual_);
    zero(weights_, m_);
    double total = 0, reached = 0;
    for (Side* s = sides_; s != end(); ++s) {
      const double delta = s->paired ? s->slack / s->z + s->excess / s->w : 0;
      weights_[s->row] += s->weight = 1 / (delta + dual_regularization_);
      s->primal = s->sign * rows_[s->row] + s->slack - s->excess - s->limit;
      s->slack_change = -s->slack * s->z, s->excess_change = -s->excess * s->w;
      total -= s->slack_change + s->excess_change;
    }
    form_.factor(c_.regularization / 100 / (1 + largest(x_, n_)), weights_);

    direction(kSolves);
    guess_states();
    for (Side* s = sides_; s != end(); ++s) {
      reached += (s->slack + primal_length_ * s->d_slack) * (s->z + dual_length_ * s->dz) +
                 (s->excess + primal_length_ * s->d_excess) * (s->w - dual_length_ * s->dz);
    }
    const double ratio = std::fmin(reached / total, 1);
    const double centre = total / std::max<int64_t>(pairs_, 1) * ratio * ratio * ratio;
    for (Side* s = sides_; s != end(); ++s) {
      if (s->paired) s->slack_change += centre - s->d_slack * s->dz;
      if (s->soft) s->excess_change += centre + s->d_excess * s->dz;
    }
    direction(kSolves);

    for (int64_t j = 0; j < n_; ++j) x_[j] += primal_length_ * dx_[j];
    zero(y_, m_);
    for (Side* s = sides_; s != end(); ++s) {
      s->slack += primal_length_ * s->d_slack, s->excess += primal_length_ * s->d_excess;
      s->z += dual_length_ * s->dz;
      if (s->soft) s->w -= dual_length_ * s->dz;
      y_[s->row] += s->sign * s->z;
    }
  }

  // Whether the dual regularization times |dz| exceeds half the primal residual.
  bool delta_limits_progress() const {
    double perturbation = 0, primal = 0;
    for (Side* s = sides_; s != end(); ++s) {
      perturbation = std::max(perturbation, dual_regularization_ * std::abs(s->dz));
      primal = std::max(primal, std::abs(s->primal));
    }
    return perturbation > 0.5 * primal;
  }

  Problem& p_;
  Matrices& form_;
  const Constants& c_ = form_.constants;
  Conclusion& conclusion_;
  const int64_t n_, m_;
  Side* sides_;
  int64_t count_ = 0, pairs_ = 0;
  double *x_, *dx_, *dual_, *work_, *y_, *dy_, *rows_, *weights_, *guess_x_, *guess_y_;
  int32_t *states_, *guess_;
  double dual_regularization_ = 0, primal_length_ = 0, dual_length_ = 0;
  Point trial_;
};

}  // namespace jaxopt_suite::qp
