// One solve: the checks, the methods and the search for a penalty, as in qp/_jax_solver.py.
#pragma once

#include "qp_active_set.h"
#include "qp_admm.h"
#include "qp_interior_point.h"

namespace jaxopt_suite::qp {

// kAuto is the interior-point method, after a try of the matrix-free ADMM if the factor is costly.
enum Method : int32_t { kActiveSet, kInteriorPoint, kAdmm, kAuto };

struct Settings {
  Method method;
  int32_t max_steps;
  bool exact, differentiated;
  Constants constants;
};

// One problem's operands and results, in the order of qp/_backend.py.
template <class T>
struct Task {
  Given<T> P, A, G;
  const T *q, *lower, *upper, *penalty, *start_x, *start_y, *tolerances;
  const T *cost_scale, *variable_scale, *row_scale, *cholesky, *whitened;  // or null
  T *x, *y, *violation;
  int32_t* states;
  T *objective, *residual, *weight;
  int32_t *status, *steps;
};

template <class T>
class Solver {
 public:
  Solver(Arena& arena, const Linalg& linalg, Shape shape, const Settings& settings, const Helpers& helpers)
      : settings_(settings), n_(shape.n), m_(shape.rows()),
        form_(arena, linalg, shape, settings.constants, helpers), scaling_(arena, form_), p_(arena, form_),
        conclusion_(arena, p_),
        active_set_(arena, p_, settings.method == kActiveSet), interior_(arena, p_, conclusion_),
        admm_(arena, p_, conclusion_), best_(arena, n_, m_), guess_x_(arena.take(n_)),
        guess_y_(arena.take(m_)), extremes_(arena.take(2 * (n_ + 1))) {
    aim(settings.exact);
  }

  // Does the work that depends on the matrices alone.
  void prepare(const Task<T>& task) {
    settings_.method == kActiveSet ? equilibrate(task) : equilibrate_blocks(task);
    if (!scaling_.finite) return;
    if (settings_.method != kActiveSet) form_.definite = form_.is_definite();
    else if (task.cholesky) form_.definite = active_set_.adopt(task.cholesky, task.whitened);
    else form_.definite = active_set_.factor();
    convex_ = form_.definite || form_.is_convex();
  }

  // Returns false if non-finite numbers may be left in the scratch memory.
  bool solve(const Task<T>& task) {
    Budget budget = {0, settings_.max_steps};
    Status status = check(task);
    on_active_rows_ = false;
    if (status == kRunning) status = search(task, budget);
    if (status == kSolved && settings_.differentiated && !p_.exact && !on_active_rows_) confirm_states(task);
    if (status == kNonConvex || status == kNonFinite || status == kInvalidInput) {
      std::fill_n(task.x, n_, 0), std::fill_n(task.y, m_, 0);
      std::fill_n(task.violation, m_, 0), std::fill_n(task.states, m_, 0);
      *task.objective = status == kNonConvex ? 0 : std::nan("");
      *task.residual = *task.objective + kInf, *task.weight = kInf;
    }
    *task.status = status, *task.steps = budget.steps;
    return status == kSolved && !troubled_;
  }

 private:
  void aim(bool exact) { p_.exact = exact, p_.rounds_to_single = sizeof(T) == 4 && !exact; }

  // A point within a loose tolerance may have other active rows than the solution, and so another
  // derivative. This goes on to the solution for its states alone, as a task without an x, whose
  // start is polished even if it passes. Failing, it makes the weight NaN.
  void confirm_states(Task<T> task) {
    Budget budget = {0, std::max(settings_.max_steps, int32_t(c_.steps_to_confirm))};
    task.start_x = std::exchange(task.x, nullptr), task.start_y = task.y;
    aim(true), p_.rtol = c_.rtol, p_.atol = 0;
    if (search(task, budget) != kSolved) *task.weight = std::nan(""), troubled_ = true;
    aim(false);
  }

  Status check(const Task<T>& task) {
    const auto finite = [](T x) { return std::isfinite(x); };
    bool sound = scaling_.finite && std::all_of(task.q, task.q + n_, finite) &&
                 std::all_of(task.start_x, task.start_x + n_, finite) &&
                 std::all_of(task.start_y, task.start_y + m_, finite);
    p_.rtol = task.tolerances[0], p_.atol = task.tolerances[1];
    bool valid = p_.rtol >= 0 && p_.atol >= 0 && !form_.triangular;
    for (int64_t i = 0; i < m_; ++i) {
      sound &= task.lower[i] <= task.upper[i] && !std::isnan(task.penalty[i]);
      valid &= task.penalty[i] >= 0;
    }
    return !sound ? kNonFinite : !valid ? kInvalidInput : !convex_ ? kNonConvex : kRunning;
  }

  static bool hard(const Task<T>& task, int64_t i) { return std::isinf(task.penalty[i]); }

  // The scaling that the active-set method's factors belong to.
  void equilibrate(const Task<T>& task) {
    form_.load(task.P, task.A, task.G);
    if (task.cholesky) scaling_.adopt(*task.cost_scale, task.variable_scale, task.row_scale);
    else scaling_.equilibrate();
    by_blocks_ = false;
  }

  // That of the other methods.
  void equilibrate_blocks(const Task<T>& task) {
    form_.load(task.P, task.A, task.G);
    scaling_.equilibrate_blocks(), by_blocks_ = true;
  }

  // Scales the problem, with one penalty in the user's units for the hard rows of each block.
  void pose(const Task<T>& task, double weight, bool without_q) {
    p_.scale(scaling_, task.q, task.lower, task.upper);
    p_.floor = by_blocks_ ? std::min(p_.rtol, c_.floor) : 0;
    if (without_q) zero(p_.q, n_);
    const auto block = [&](int64_t i) { return 2 * scaling_.row_block[i]; };
    std::fill_n(extremes_, 2 * scaling_.blocks, 0);
    for (int64_t i = 0; weight < kInf && i < m_; ++i) {
      if (!hard(task, i) || (p_.lower[i] == -kInf && p_.upper[i] == kInf)) continue;
      extremes_[block(i)] = std::max(extremes_[block(i)], p_.row_unit[i]);
      extremes_[block(i) + 1] = std::max(extremes_[block(i) + 1], 1 / p_.row_unit[i]);
    }
    for (int64_t i = 0; i < m_; ++i) {
      p_.penalty[i] = task.penalty[i] * (p_.row_unit[i] / p_.row_cost[i]);
      if (!hard(task, i) || extremes_[block(i)] == 0) continue;
      const double middle = std::sqrt(extremes_[block(i)] / extremes_[block(i) + 1]);
      p_.penalty[i] = weight * p_.row_unit[i] / power_of_two(middle);
    }
  }

  // Makes best_ a point that is given in the user's units. Returns whether its x is not 0.
  template <class Real>
  bool start_from(const Real* x, const Real* y) {
    for (int64_t j = 0; j < n_; ++j) best_.x[j] = x[j] / p_.x_unit[j];
    for (int64_t i = 0; i < m_; ++i) best_.y[i] = y[i] * (p_.row_unit[i] / p_.row_cost[i]);
    return largest(best_.x, n_) > 0;
  }

  // Under an ill-conditioned P, the solution of quite another problem may pass the test. So at
  // the default tolerance a Newton step confirms a start, unless it is exact.
  bool start_will_do(const Task<T>& task) const {
    return task.x && best_.passes() && (!p_.exact || best_.error() * p_.rtol <= 16 * kRounding);
  }

  Status try_active_set(const Task<T>& task, double weight, Budget& budget) {
    if (by_blocks_) equilibrate(task);
    pose(task, weight, false);
    if (start_from(task.start_x, task.start_y)) p_.measure(best_);
    else best_.forget();
    if (start_will_do(task)) return kSolved;
    copy(guess_y_, best_.y, m_);
    const Status status = active_set_.run(guess_y_, best_, budget);
    if ((on_active_rows_ = status == kSolved)) return status;
    troubled_ = true;
    double radius = 0;
    zero(guess_x_, n_);
    if (status == kStalled) return kRunning;
    return conclusion_.from_step(guess_x_, active_set_.conflict(), radius, best_);
  }

  Status attempt(const Task<T>& task, double weight, bool without_q, Budget& budget) {
    const bool fast = settings_.method == kActiveSet && form_.definite && !budget.spent();
    if (fast) {
      if (const Status status = try_active_set(task, weight, budget); status != kRunning) return status;
      for (int64_t j = 0; j < n_; ++j) guess_x_[j] = finite_or_zero(best_.x[j] * p_.x_unit[j]);
      for (int64_t i = 0; i < m_; ++i) {
        guess_y_[i] = finite_or_zero(best_.y[i] * (p_.row_cost[i] / p_.row_unit[i]));
      }
    }
    if (!by_blocks_) equilibrate_blocks(task);
    pose(task, weight, without_q);
    const bool warm = fast ? start_from(guess_x_, guess_y_) : start_from(task.start_x, task.start_y);
    p_.measure(best_);
    if (start_will_do(task)) return kSolved;
    if (form_.start_iterating(settings_.method == kInteriorPoint)) {
      Budget own = budget;  // leaves steps for the factor, if there can be one
      if (form_.can_factor()) own.limit -= (budget.limit - budget.steps) / 2;
      const Status status = admm_.run(best_, own);
      budget.steps = own.steps;
      if ((status != kStalled && status != kMaxSteps) || !form_.stop_iterating()) return status;
    } else if (form_.augmented() && settings_.method != kAdmm && best_.error() > 1 &&
               (warm || form_.definite)) {
      if (const Status status = conclusion_.from_guess(best_, budget); status != kRunning) return status;
    } else if (best_.error() <= 1 || (warm && !budget.spent() && settings_.method != kAdmm)) {
      const int rounds = best_.error() <= 1 ? c_.most_rounds : c_.few_rounds;
      const Status status = conclusion_.from_point(best_.x, best_.y, best_.states, rounds, best_);
      if (status != kRunning) return status;
    }
    return settings_.method == kAdmm ? admm_.run(best_, budget) : interior_.run(best_, budget);
  }

  // The objective can keep a method from finding a Farkas vector. Without it, the least total
  // violation is a well-scaled linear program, whose multipliers are one.
  bool phase_one_proves_conflict(const Task<T>& task, Budget& budget) {
    if (form_.iterates()) return false;
    pose(task, kInf, true);
    const bool definite = std::exchange(form_.definite, false), exact = p_.exact;
    const double rtol = std::exchange(p_.rtol, c_.rtol), atol = std::exchange(p_.atol, 0);
    form_.curvature = 0, aim(true), best_.forget();
    for (int64_t i = 0; i < m_; ++i) {
      if (hard(task, i)) p_.penalty[i] = 1;
      else p_.lower[i] = -kInf, p_.upper[i] = kInf;
    }
    interior_.run(best_, budget);
    p_.atol = atol, pose(task, kInf, true);
    const bool proven = conclusion_.from_multipliers(best_);
    form_.definite = definite, p_.rtol = rtol, aim(exact);
    return proven;
  }

  Status search(const Task<T>& task, Budget& budget) {
    bool conflict = false, ray = false;  // what has been proven
    bool tried_phase_one = false;
    for (int stage = 0;;) {
      const double weight = stage ? c_.penalty * std::pow(c_.growth, stage - 1) : kInf;
      const Status found = attempt(task, weight, ray, budget);
      if (best_.error() == kInf) return kNonFinite;
      // Rows that conflict can meet far away, where their rounding has opened a wedge.
      bool violated = ray && c_.rounding * largest(best_.x, n_) > 1 / c_.oversize;
      violated |= stage > 0 && best_.overpriced;
      const bool drifts = ray || (stage > 0 && !p_.exact && !form_.definite);
      for (int64_t i = 0; i < m_; ++i) {
        // Far along a ray or a flat direction, a row's terms would excuse any conflict.
        const double excess = std::max(best_.rows[i] - p_.upper[i], p_.lower[i] - best_.rows[i]);
        const bool far = drifts && excess > p_.atol / p_.row_unit[i] + p_.rtol * c_.usual_terms;
        violated |= hard(task, i) && (best_.violation[i] != 0 || far);
      }
      const bool relaxed = stage > 0, unbounded = found == kUnbounded, last = stage == c_.penalty_stages;
      conflict |= found == kInfeasible;
      Status status = kRunning;
      if (found == kSolved && !violated && !conflict) status = ray ? kUnbounded : kSolved;
      else if (conflict && (budget.spent() || (relaxed && !unbounded))) status = kInfeasible;
      else if (budget.spent()) status = kMaxSteps;
      else if (last ? !conflict : !relaxed && !conflict && !unbounded && !violated) status = kStalled;
      if (!relaxed || (status != kRunning && status != kMaxSteps && status != kStalled)) {
        write(task, weight);
      }
      // At a loose tolerance the penalties come first, as they may find a point that will do.
      const bool stuck = status == kStalled || (p_.exact && !relaxed && status == kRunning && found == kStalled);
      if (stuck && (violated || relaxed) && !std::exchange(tried_phase_one, true) && phase_one_proves_conflict(task, budget)) {
        conflict = troubled_ = true, stage = 1;
        continue;
      }
      if (status != kRunning) return status;
      // Along a ray only feasibility is left to decide.
      if (unbounded && (!relaxed || last)) ray = true;
      else ++stage;
      troubled_ = true;
    }
  }

  void write(const Task<T>& task, double weight) const {
    std::copy_n(best_.states, m_, task.states);
    if (!task.x) return;
    const auto narrow = [](double x) { return T(finite_or_zero(T(x))); };
    for (int64_t j = 0; j < n_; ++j) task.x[j] = narrow(best_.x[j] * p_.x_unit[j]);
    for (int64_t i = 0; i < m_; ++i) {
      task.y[i] = narrow(best_.y[i] * (p_.row_cost[i] / p_.row_unit[i]));
      task.violation[i] = narrow(best_.violation[i] * p_.row_unit[i]);
    }
    double objective = best_.quadratic;
    for (int64_t j = 0; j < n_; ++j) objective += task.q[j] * (best_.x[j] * p_.x_unit[j]);
    *task.objective = objective;
    *task.residual = largest(best_.residuals, 3);
    *task.weight = weight;
  }

  const Settings settings_;
  const int64_t n_, m_;
  Matrices form_;
  const Constants& c_ = form_.constants;
  Scaling scaling_;
  Problem p_;
  Conclusion conclusion_;
  ActiveSet active_set_;
  InteriorPoint interior_;
  Admm admm_;
  Point best_;
  double *guess_x_, *guess_y_, *extremes_;
  bool convex_ = false, troubled_ = false, by_blocks_ = false;
  bool on_active_rows_ = false;  // whether the active-set method has found the point
};

}  // namespace jaxopt_suite::qp
