// Mehrotra's method with elastic rows: the counterpart of qp/_interior_point.py.
//
// Sparse problems are larger and often degenerate, and their L D L' does not pivot. They get a
// start that follows the bounds, regularizations that adapt, and a way out of a jam.
#pragma once

#include "qp_conclusion.h"

namespace jaxopt_suite::qp {

class InteriorPoint {
 public:
  InteriorPoint(Arena& arena, Problem& problem, Conclusion& conclusion)
      : p_(problem), form_(problem.form), conclusion_(conclusion), n_(p_.n), m_(p_.m),
        s_(arena, 2 * m_), errors_(arena.take(m_)), implied_(arena.take(m_)),
        x_(arena.take(n_)), dx_(arena.take(n_)),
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
  static constexpr int kExtraSteps = 8;
  static constexpr double kLeastDelta = 100 * kEps;
  static constexpr double kShortStep = 0.1;  // so many in a row are a jam, which is undone so often
  static constexpr int kJam = 3, kMostJams = 5;

  Status run_from(double least_slack, Point& best, Budget& budget) {
    begin(least_slack);
    double records[3] = {kInf, kInf, kInf}, least_merit = kInf, radius = c_.first_radius;
    bool tried = false;  // whether the guessed states have been polished
    for (int step = 1, waited = 0, extra = 0;; ++step) {
      if (extra && (extra++ > kExtraSteps || budget.spent()) && best.passes()) return kSolved;
      if (budget.spent()) return kMaxSteps;
      ++budget.steps, ++waited;
      advance();
      if (sparse_ && is_on_its_way() && !budget.spent() && step < c_.interior_steps) {
        waited = 0;
        continue;
      }
      copy(trial_.x, x_, n_), copy(trial_.y, y_, m_);
      p_.measure(trial_);
      const double merit = trial_.merit();
      const bool infeasible = trial_.errors[kPrimal] > 1 && trial_.relative[kPrimal] > 1e3 * kEps;
      if (!sparse_ && infeasible && delta_limits_progress()) delta_ = std::max(delta_ / 10, kLeastDelta);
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
      if (sparse_ && best.passes() && !p_.exact) return kSolved;

      const bool stalled = merit == kInf || waited >= c_.patience || step >= c_.interior_steps;
      // Without atol an interior point passes late, as every inactive row has a multiplier.
      const bool early = p_.atol == 0 && merit <= c_.polish_merit && steady && !tried;
      Status status = passed || extra || merit == kInf ? kRunning : conclusion_.from_step(dx_, dy_, radius, best);
      if (status == kRunning && (passed || stalled || early) && least_merit < kInf) {
        const int rounds = stalled ? c_.most_rounds : c_.few_rounds;
        status = stalled && best.error() <= 1
                     ? conclusion_.from_point(best.x, best.y, best.states, rounds, best)
                     : conclusion_.from_point(guess_x_, guess_y_, guess_, rounds, best);
        tried = true;
        // The polish has too few rounds to sort out many rows, which a few more steps will.
        if (sparse_ && status == kSolved && !stalled && !conclusion_.settled()) status = kRunning, extra += !extra;
      }
      if (status != kRunning || stalled) return status != kRunning ? status : kStalled;
    }
  }

  // Each finite bound of a row is a side: sign * row + slack - excess = limit. Its z pairs with
  // the slack, and w = penalty - z with the excess. The soft sides come first, as only they have
  // an excess. The hard equalities come last, and have only z, which is free.
  struct Sides {
    Sides(Arena& arena, int64_t most) : row(arena.take<int32_t>(most)) {
      for (double** field : {&sign, &limit, &slack, &z, &weight, &primal, &d_slack, &dz, &slack_change,
                             &inverse_z, &excess, &w, &d_excess, &excess_change}) {
        *field = arena.take(most);
      }
    }
    int64_t soft = 0, paired = 0, count = 0;  // where each kind ends
    int32_t* row;
    double *sign, *limit, *slack, *z, *weight, *primal, *d_slack, *dz, *slack_change, *inverse_z;
    double *excess, *w, *d_excess, *excess_change;
  };

  void list_sides() {
    s_.count = 0;
    for (int64_t* end : {&s_.soft, &s_.paired, &s_.count}) {
      for (int64_t i = 0; i < m_; ++i) {
        if (end != (!p_.hard(i) ? &s_.soft : p_.equality(i) ? &s_.count : &s_.paired)) continue;
        for (const double sign : {1.0, -1.0}) {
          const double limit = sign > 0 ? p_.upper[i] : -p_.lower[i];
          if (limit == kInf || (end == &s_.count && sign < 0)) continue;
          s_.row[s_.count] = i, s_.sign[s_.count] = sign, s_.limit[s_.count++] = limit;
        }
      }
      *end = s_.count;
    }
  }

  // Adds up the sides of each row.
  void to_rows(const double* of_sides, double* rows) const {
    zero(rows, m_);
    for (int64_t k = 0; k < s_.count; ++k) rows[s_.row[k]] += s_.sign[k] * of_sides[k];
  }

  void begin(double least) {
    list_sides();
    sparse_ = form_.augmented(), short_steps_ = jams_ = 0, gap_ = cost_ = 1;
    double penalty = 0, violation = 0;
    zero(weights_, m_), zero(s_.z, s_.count);
    for (int64_t k = 0; k < s_.count; ++k) weights_[s_.row[k]] = 1;
    for (int64_t k = 0; k < s_.soft; ++k) penalty = std::max(penalty, p_.penalty[s_.row[k]]);
    for (int64_t i = 0; i < m_; ++i) rows_[i] = clip(0, p_.lower[i], p_.upper[i]);
    form_.factor(c_.start_shift, weights_);
    for (int64_t j = 0; j < n_; ++j) x_[j] = -p_.q[j];
    form_.solve(x_, rows_);
    form_.jvp(x_, rows_);
    for (int64_t k = 0; k < s_.count; ++k) {
      s_.slack[k] = s_.limit[k] - s_.sign[k] * rows_[s_.row[k]],
      violation = std::max(violation, -s_.slack[k]);
    }
    const double margin = sparse_ ? 0.1 : 1;
    least = std::max(least * margin, margin + violation);
    if (sparse_ && s_.paired) {  // x is likely to come near many of its bounds
      double* quartile = s_.dz + 3 * s_.paired / 4;
      std::transform(s_.slack, s_.slack + s_.paired, s_.dz, finite_or_zero);
      std::nth_element(s_.dz, quartile, s_.dz + s_.paired);
      // Those that are farther still may stand for none, so only a second try goes by them.
      if (*quartile < c_.large_start * least) least = std::max(least, *quartile / 10);
    }
    shift_ = c_.regularization / least, delta_ = kDualRegularization * (sparse_ ? least : 1);
    const double product = least * std::sqrt(1 + penalty) * (sparse_ ? std::max(violation, 1.0) : 1);
    for (int64_t k = 0; k < s_.paired; ++k) {
      const double limit = p_.penalty[s_.row[k]];
      s_.z[k] = std::min(product / std::max(s_.slack[k], least), limit / 2);
      s_.slack[k] = product / s_.z[k];
      if (k < s_.soft) s_.w[k] = limit - s_.z[k], s_.excess[k] = product / s_.w[k];
    }
    to_rows(s_.z, y_);
  }

  // The Newton direction for the sides' wanted changes of product.
  void direction(int solves) {
    for (int64_t k = 0; k < s_.paired; ++k)
      s_.dz[k] = s_.weight[k] * (s_.primal[k] + s_.slack_change[k] * s_.inverse_z[k]);
    for (int64_t k = 0; k < s_.soft; ++k) s_.dz[k] -= s_.weight[k] * s_.excess_change[k] / s_.w[k];
    for (int64_t k = s_.paired; k < s_.count; ++k) s_.dz[k] = s_.weight[k] * s_.primal[k];
    to_rows(s_.dz, dy_);
    copy(dx_, dual_, n_), form_.solve(dx_, dy_, implied_);
    for (int64_t j = 0; j < n_; ++j) dx_[j] = -dx_[j];
    for (int64_t k = 0; k < s_.count; ++k) s_.dz[k] -= s_.weight[k] * s_.sign[k] * implied_[s_.row[k]];
    while (--solves && refine()) {}
    for (int64_t k = 0; k < s_.paired; ++k)
      s_.d_slack[k] = (s_.slack_change[k] - s_.slack[k] * s_.dz[k]) * s_.inverse_z[k];
    for (int64_t k = 0; k < s_.soft; ++k)
      s_.d_excess[k] = (s_.excess_change[k] + s_.excess[k] * s_.dz[k]) / s_.w[k];

    const auto shorten = [](double& length, double value, double change) {
      if (value + length * change < 0) length = -value / change;
    };
    const double fraction = clip(sparse_ ? 1 - gap_ / cost_ : 0, c_.fraction_to_boundary, 0.9999);
    double primal = 1 / fraction, dual = 1 / fraction;
    for (int64_t k = 0; k < s_.paired; ++k)
      shorten(primal, s_.slack[k], s_.d_slack[k]), shorten(dual, s_.z[k], s_.dz[k]);
    for (int64_t k = 0; k < s_.soft; ++k)
      shorten(primal, s_.excess[k], s_.d_excess[k]), shorten(dual, s_.w[k], -s_.dz[k]);
    primal_length_ = fraction * primal, dual_length_ = fraction * dual;
  }

  // One step of iterative refinement, unless the direction is accurate. `implied_` is -C dx as
  // the solves have it, which in an augmented system has an error of its own.
  bool refine() {
    to_rows(s_.dz, dy_), form_.hvp(dx_, work_);
    for (int64_t j = 0; j < n_; ++j) work_[j] += dual_[j];
    form_.add_vjp(dy_, work_);
    const double floor = sparse_ ? 0.01 * mean_product_ : 0;
    bool accurate = largest(work_, n_) <= 1e-3 * largest(dual_, n_) + floor;
    if (sparse_) {
      form_.jvp(dx_, errors_);
      for (int64_t i = 0; i < m_; ++i) errors_[i] = weights_[i] > 0 ? errors_[i] + implied_[i] : 0;
      accurate = accurate && largest(errors_, m_) <= 1e-3 * largest(s_.primal, s_.count) + floor;
      for (int64_t i = 0; !accurate && i < m_; ++i) dy_[i] = weights_[i] * errors_[i];
    }
    if (accurate) return false;
    form_.solve(work_, sparse_ ? dy_ : nullptr, rows_);
    for (int64_t j = 0; j < n_; ++j) dx_[j] -= work_[j];
    for (int64_t i = 0; sparse_ && i < m_; ++i) implied_[i] += rows_[i] -= errors_[i];
    for (int64_t k = 0; k < s_.count; ++k) s_.dz[k] -= s_.weight[k] * s_.sign[k] * rows_[s_.row[k]];
    return true;
  }

  // Tapia's indicator: the predictor step takes whichever of a pair will vanish to about 0.
  void guess_states() {
    std::fill_n(states_, m_, 0);
    for (int64_t k = 0; k < s_.count; ++k) {
      const int32_t i = s_.row[k], side = s_.sign[k];
      if (k < s_.paired && side * y_[i] < 0) continue;
      if (k < s_.soft && s_.dz[k] > s_.w[k] / 2) states_[i] = side * kSaturated;
      else if (p_.equality(i)) states_[i] = kActive;
      else if (s_.dz[k] > -s_.z[k] / 2) states_[i] = side * kActive;
    }
  }

  // The sum of the products after the step.
  double products() const {
    const double primal = primal_length_, dual = dual_length_;
    double total = 0;
    for (int64_t k = 0; k < s_.paired; ++k)
      total += (s_.slack[k] + primal * s_.d_slack[k]) * (s_.z[k] + dual * s_.dz[k]);
    for (int64_t k = 0; k < s_.soft; ++k)
      total += (s_.excess[k] + primal * s_.d_excess[k]) * (s_.w[k] - dual * s_.dz[k]);
    return total;
  }

  void advance() {
    form_.jvp(x_, rows_);
    form_.hvp(x_, dual_);
    double quadratic = 0, linear = 0;
    for (int64_t j = 0; j < n_; ++j)
      quadratic += x_[j] * dual_[j], linear += x_[j] * p_.q[j], dual_[j] += p_.q[j];
    form_.add_vjp(y_, dual_);
    double total = 0;
    for (int64_t k = 0; k < s_.count; ++k) s_.primal[k] = s_.sign[k] * rows_[s_.row[k]] - s_.limit[k];
    for (int64_t k = 0; k < s_.paired; ++k) {
      s_.primal[k] += s_.slack[k], s_.inverse_z[k] = 1 / s_.z[k],
                                   s_.weight[k] = s_.slack[k] * s_.inverse_z[k];
      total -= s_.slack_change[k] = -s_.slack[k] * s_.z[k];
    }
    for (int64_t k = 0; k < s_.soft; ++k) {
      s_.primal[k] -= s_.excess[k], s_.weight[k] += s_.excess[k] / s_.w[k];
      total -= s_.excess_change[k] = -s_.excess[k] * s_.w[k];
    }
    mean_product_ = total / std::max<int64_t>(s_.paired + s_.soft, 1);
    zero(s_.weight + s_.paired, s_.count - s_.paired), zero(weights_, m_);
    for (int64_t k = 0; k < s_.count; ++k) s_.weight[k] = 1 / (s_.weight[k] + delta_);
    for (int64_t k = 0; k < s_.count; ++k) weights_[s_.row[k]] += s_.weight[k];
    const bool regular =
        form_.factor(sparse_ ? shift_ : c_.regularization / 100 / (1 + largest(x_, n_)), weights_);

    direction(sparse_ && s_.paired ? 1 : kSolves);
    guess_states();
    if (s_.paired) {
      const double ratio = std::fmin(products() / total, 1), centre = mean_product_ * ratio * ratio * ratio;
      // The second-order term belongs to a full step, and misleads where hardly any is possible.
      const double damp = sparse_ && length() < kShortStep / 10 ? length() : 1;
      for (int64_t k = 0; k < s_.paired; ++k)
        s_.slack_change[k] += centre - damp * s_.d_slack[k] * s_.dz[k];
      for (int64_t k = 0; k < s_.soft; ++k)
        s_.excess_change[k] += centre + damp * s_.d_excess[k] * s_.dz[k];
      direction(kSolves);
    }

    cost_ = std::max({1.0, quadratic, std::abs(linear)}), gap_ = products();
    short_steps_ = length() < kShortStep ? short_steps_ + 1 : 0;
    if (sparse_ && short_steps_ == kJam && jams_++ < kMostJams) leave_jam();
    else move();
    to_rows(s_.z, y_), to_rows(s_.dz, dy_);
    if (sparse_) adapt_regularizations(regular);
  }

  double length() const { return std::min(primal_length_, dual_length_); }

  void move() {
    for (int64_t j = 0; j < n_; ++j) x_[j] += primal_length_ * dx_[j];
    for (int64_t k = 0; k < s_.paired; ++k) s_.slack[k] += primal_length_ * s_.d_slack[k];
    for (int64_t k = 0; k < s_.count; ++k) s_.z[k] += dual_length_ * s_.dz[k];
    for (int64_t k = 0; k < s_.soft; ++k)
      s_.excess[k] += primal_length_ * s_.d_excess[k], s_.w[k] -= dual_length_ * s_.dz[k];
  }

  // The products have become too small for the way that is left. So each slack and multiplier
  // takes the size that a full step would give it, as in the start of Gertz and Wright (2003).
  void leave_jam() {
    double mean = 0;
    for (int64_t k = s_.soft; k < s_.paired; ++k) {
      s_.slack[k] = std::max(s_.slack[k], std::abs(s_.slack[k] + s_.d_slack[k]));
      s_.z[k] = std::max(s_.z[k], std::abs(s_.z[k] + s_.dz[k]));
      mean += s_.slack[k] * s_.z[k] / s_.paired;
    }
    const double least = std::max(mean / 10, 10 * mean_product_);
    for (int64_t k = s_.soft; k < s_.paired; ++k) {
      const double growth = std::sqrt(std::max(least / (s_.slack[k] * s_.z[k]), 1.0));
      s_.slack[k] *= growth, s_.z[k] *= growth;
    }
    short_steps_ = 0;
  }

  // Whether the last step was long, and left a gap that is far from passing. Testing the point
  // would cost about as much as the step.
  bool is_on_its_way() const {
    const double near = std::max(10 * p_.rtol, p_.atol > 0 ? 1e-8 : c_.polish_merit);
    const bool falls = gap_ < mean_product_ * (s_.paired + s_.soft);
    return length() > kShortStep && falls && gap_ > near * cost_ && gap_ * p_.x_cost[0] > 10 * p_.atol;
  }

  // Whether the dual regularization times |dz| exceeds half the primal residual.
  bool delta_limits_progress() const {
    return delta_ * largest(s_.dz, s_.count) > 0.5 * largest(s_.primal, s_.count);
  }

  // Each falls once it holds its residual up. Pivots that are lost to rounding raise delta again.
  void adapt_regularizations(bool regular) {
    if (!delta_limits_progress()) {
      if (!regular) delta_ = std::min(10 * delta_, 10 * kDualRegularization);
    } else if (largest(s_.primal, s_.count) > 1e3 * kEps * std::max(1.0, largest(x_, n_))) {
      delta_ = std::max(delta_ / 10, kLeastDelta);
    }
    if (length() > 3 * kShortStep && shift_ * largest(dx_, n_) > 0.1 * largest(dual_, n_)) {
      shift_ = std::max(shift_ / 10, 1e-12 * c_.regularization);
    }
  }

  Problem& p_;
  Matrices& form_;
  const Constants& c_ = form_.constants;
  Conclusion& conclusion_;
  const int64_t n_, m_;
  Sides s_;
  double *errors_, *implied_, *x_, *dx_, *dual_, *work_, *y_, *dy_, *rows_, *weights_, *guess_x_, *guess_y_;
  int32_t *states_, *guess_;
  bool sparse_ = false;
  int short_steps_ = 0, jams_ = 0;
  double shift_ = 0, delta_ = 0;  // the primal regularization if it is sparse, and the dual one
  double mean_product_ = 0, gap_ = 0, cost_ = 0, primal_length_ = 0, dual_length_ = 0;
  Point trial_;
};

}  // namespace jaxopt_suite::qp
