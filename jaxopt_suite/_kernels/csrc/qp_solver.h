// One solve: the checks, the fallback and the search for a penalty. The twin of qp/_driver.py.
#pragma once

#include "qp_active_set.h"
#include "qp_admm.h"
#include "qp_interior_point.h"

namespace jaxopt_suite::qp {

enum Method : int32_t { kActiveSet, kInteriorPoint, kAdmm };

struct Settings {
  Method method;
  int32_t max_steps;
  bool exact;
};

// One problem's operands and results, which _qp.py describes.
template <class T>
struct Task {
  const T *P, *A, *G, *q, *lower, *upper, *penalty, *start_x, *start_y, *tolerances;
  const T *cost_scale, *variable_scale, *row_scale, *cholesky, *whitened;  // or null
  T *x, *y, *violation;
  int32_t* states;
  T *objective, *residual, *weight;
  int32_t *status, *steps;
};

template <class T>
constexpr const Precision& precision_of() {
  return sizeof(T) == 4 ? kSingle : kDouble;
}

template <class T>
class Solver {
 public:
  Solver(Arena& arena, const Linalg& linalg, Shape shape, Settings settings)
      : settings_(settings), n_(shape.n), m_(shape.rows()),
        form_(arena, linalg, shape, precision_of<T>()), p_(arena, form_), polisher_(arena, p_),
        active_set_(arena, p_, settings.method == kActiveSet), interior_(arena, p_, polisher_),
        admm_(arena, p_, polisher_), best_(arena, n_, m_), start_y_(arena.take(m_)) {}

  // Does the work that depends on the matrices alone.
  void prepare(const Task<T>& task) {
    form_.load(task.P, task.A, task.G);
    if (task.cholesky) {
      form_.cost = *task.cost_scale;
      std::copy_n(task.variable_scale, n_, form_.variable_scale);
      std::copy_n(task.row_scale, form_.stored, form_.row_scale);
      const auto finite = [](double x) { return std::isfinite(x); };
      form_.finite = std::all_of(form_.P.row(0), form_.P.row(n_), finite) &&
                     std::all_of(form_.C.row(0), form_.C.row(form_.stored), finite);
    } else {
      form_.equilibrate();
    }
    if (!form_.finite) return;
    form_.apply_scales();
    if (task.cholesky) p_.definite = active_set_.adopt(task.cholesky, task.whitened);
    else p_.definite = settings_.method == kActiveSet ? active_set_.factor() : form_.is_definite();
    convex_ = p_.definite || form_.is_convex();
  }

  // Returns false if non-finite numbers may be left in the scratch memory.
  bool solve(const Task<T>& task) {
    Budget budget = {0, settings_.max_steps};
    Status status = check(task);
    if (status == kRunning) status = search(task, budget);
    if (status >= kNonConvex) {
      std::fill_n(task.x, n_, 0), std::fill_n(task.y, m_, 0);
      std::fill_n(task.violation, m_, 0), std::fill_n(task.states, m_, 0);
      *task.objective = status == kNonConvex ? 0 : std::nan("");
      *task.residual = *task.objective + kInf, *task.weight = kInf;
    }
    *task.status = status, *task.steps = budget.steps;
    return status == kSolved && !troubled_;
  }

 private:
  static constexpr int kPenalties = 3;

  Status check(const Task<T>& task) {
    const auto finite = [](T x) { return std::isfinite(x); };
    bool sound = form_.finite && std::all_of(task.q, task.q + n_, finite) &&
                 std::all_of(task.start_x, task.start_x + n_, finite) &&
                 std::all_of(task.start_y, task.start_y + m_, finite);
    p_.rtol = task.tolerances[0], p_.atol = task.tolerances[1];
    bool valid = p_.rtol >= 0 && p_.atol >= 0;
    for (int64_t i = 0; i < m_; ++i) {
      sound &= task.lower[i] <= task.upper[i] && !std::isnan(task.penalty[i]);
      valid &= task.penalty[i] >= 0;
    }
    return !sound ? kNonFinite : !valid ? kInvalidInput : !convex_ ? kNonConvex : kRunning;
  }

  static bool hard(const Task<T>& task, int64_t i) { return std::isinf(task.penalty[i]); }

  double weight_at(const Task<T>& task, int stage) const {
    double low = kInf, high = 0;
    for (int64_t i = 0; stage > 0 && i < m_; ++i) {
      if (!hard(task, i) || (p_.lower[i] == -kInf && p_.upper[i] == kInf)) continue;
      low = std::min(low, p_.row_unit[i]), high = std::max(high, p_.row_unit[i]);
    }
    if (high == 0) return kInf;
    const double size = form_.precision.penalty * std::pow(form_.precision.growth, stage - 1);
    return power_of_two(size * p_.cost_unit / std::sqrt(low * high));
  }

  Status attempt(const Task<T>& task, double weight, Budget& budget) {
    bool warm = false;
    for (int64_t i = 0; i < m_; ++i) {
      const double unit = p_.row_unit[i] / p_.cost_unit;
      p_.penalty[i] = (hard(task, i) ? weight : task.penalty[i]) * unit;
      best_.y[i] = start_y_[i] = task.start_y[i] * unit;
    }
    for (int64_t j = 0; j < n_; ++j) warm |= (best_.x[j] = task.start_x[j] / p_.x_unit[j]) != 0;
    const bool fast = settings_.method == kActiveSet && p_.definite && !budget.spent();
    if (warm || !fast) {
      p_.measure(best_);
      if (best_.error() <= 1) return kSolved;
    } else {
      best_.errors[0] = kInf;
    }
    if (fast) {
      const Status status = active_set_.run(start_y_, best_, budget);
      if (status != kStalled) return status;
      troubled_ = true;
    }
    if (settings_.method == kAdmm) return admm_.run(best_, budget, settings_.exact);
    return interior_.run(best_, budget);
  }

  Status search(const Task<T>& task, Budget& budget) {
    p_.scale(task.q, task.lower, task.upper);
    bool conflict = false;
    double last_broken = kInf;
    for (int stage = 0;; ++stage) {
      const double weight = weight_at(task, stage);
      const Status found = attempt(task, weight, budget);
      if (best_.error() == kInf) return kNonFinite;
      double broken = 0;
      for (int64_t i = 0; i < m_; ++i) {
        if (hard(task, i)) broken += std::abs(best_.violation[i]) * p_.row_unit[i];
      }
      const bool relaxed = stage > 0, solved = found == kSolved, unbounded = found == kUnbounded;
      const bool last = budget.spent() || stage == kPenalties;
      conflict |= found == kInfeasible || (relaxed && solved && broken >= 0.99 * last_broken);
      Status status = kRunning;
      if (solved && broken == 0) status = kSolved;
      else if (conflict && (last || (relaxed && !unbounded))) status = kInfeasible;
      else if (unbounded && !relaxed) status = kUnbounded;
      else if (budget.spent()) status = kMaxSteps;
      else if (last || (!relaxed && !conflict && broken == 0)) status = kStalled;
      if (!relaxed || status == kSolved || status == kInfeasible) write(task, weight);
      if (status != kRunning) return status;
      last_broken = relaxed && solved ? broken : kInf;
      troubled_ = true;
    }
  }

  void write(const Task<T>& task, double weight) const {
    const auto narrow = [](double x) { return T(finite_or_zero(T(x))); };
    for (int64_t j = 0; j < n_; ++j) task.x[j] = narrow(best_.x[j] * p_.x_unit[j]);
    for (int64_t i = 0; i < m_; ++i) {
      task.y[i] = narrow(best_.y[i] * (p_.cost_unit / p_.row_unit[i]));
      task.violation[i] = narrow(best_.violation[i] * p_.row_unit[i]);
      task.states[i] = p_.classify(i, best_.rows[i], best_.y[i]);
    }
    *task.objective = best_.objective * p_.cost_unit;
    *task.residual = largest(best_.residuals, 3);
    *task.weight = weight;
  }

  const Settings settings_;
  const int64_t n_, m_;
  Matrices form_;
  Problem p_;
  Polisher polisher_;
  ActiveSet active_set_;
  InteriorPoint interior_;
  Admm admm_;
  Point best_;
  double* start_y_;
  bool convex_ = false, troubled_ = false;
};

}  // namespace jaxopt_suite::qp
