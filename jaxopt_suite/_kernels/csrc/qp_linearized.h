// The counterpart of `solve_linearized` in qp/_backend.py.
#pragma once

#include "qp_kkt.h"

namespace jaxopt_suite::qp {

// The linear system of a derivative, in the user's units.
template <class T>
class Linearized {
 public:
  Linearized(Arena& arena, const Linalg& linalg, Shape shape, const Constants& constants,
             const Helpers& helpers)
      : helpers(helpers),
        form_(arena, linalg, shape, constants, this->helpers),
        s_(arena, form_),
        kkt_(arena, form_),
        x_(arena.take(form_.n)),
        y_(arena.take(form_.m)),
        trial_x_(arena.take(form_.n)),
        trial_y_(arena.take(form_.m)),
        sizes_(arena.take(form_.n + 1)) {
    kkt_.negligible = constants.coupling;  // a tangent times the noise in x
  }

  void factor(Given<T> P, Given<T> A, Given<T> G, const T* delta) {
    form_.load(P, A, G);
    // An inactive row is no part of the system, and must not distort its scaling.
    for (int64_t i = 0; i < form_.stored; ++i) {
      if (!(delta[i] < kInf)) form_.C.clear_row(i);
    }
    s_.equilibrate_blocks(), form_.start_iterating();
    for (int64_t i = 0; i < form_.m; ++i) {
      kkt_.delta[i] = delta[i] * s_.rows[i] * s_.rows[i] / s_.cost[s_.row_block[i]];
    }
    level_ = -1;
  }

  // Returns whether the solution passed its test. If not, it is NaN.
  bool solve(const T* f, const T* g, T* x, T* y) {
    // Each block's right-hand side is brought near 1, so that none hides another.
    const auto of_variable = [&](int64_t j) -> double& { return sizes_[s_.variable_block[j]]; };
    const auto of_row = [&](int64_t i) -> double& { return sizes_[s_.row_block[i]]; };
    zero(sizes_, s_.blocks);
    for (int64_t j = 0; j < form_.n; ++j) {
      kkt_.f[j] = s_.cost[s_.variable_block[j]] * s_.variables[j] * f[j];
      of_variable(j) = std::max(of_variable(j), std::abs(kkt_.f[j]));
    }
    for (int64_t i = 0; i < form_.m; ++i) {
      kkt_.g[i] = kkt_.delta[i] < kInf ? s_.rows[i] * g[i] : 0;
      of_row(i) = std::max(of_row(i), std::abs(kkt_.g[i]));
    }
    for (int32_t k = 0; k < s_.blocks; ++k) sizes_[k] = power_of_two(sizes_[k] > 0 ? sizes_[k] : 1);
    for (int64_t j = 0; j < form_.n; ++j) kkt_.f[j] /= of_variable(j);
    for (int64_t i = 0; i < form_.m; ++i) kkt_.g[i] /= of_row(i);

    const double tolerance = form_.constants.derivative;
    // Large multipliers that cancel can hide an error in x under the tolerance. So the levels
    // go on until one converges to rounding, and otherwise the least backward error counts.
    double least = kInf;
    for (int attempt = 0, level = 0; least > 0 && s_.finite && level < Kkt::kLevels; ++attempt) {
      if (level > 0 && least == kInf && form_.stop_iterating()) level = attempt = 0, level_ = -1;
      if (level > 0 && least < kInf && form_.iterates()) break;
      if (level != level_) kkt_.factor(level_ = level), ++work_done.derivative_factors;
      if (level == 0) zero(trial_x_, form_.n), zero(trial_y_, form_.m);
      double left = kkt_.solve(trial_x_, trial_y_);
      const bool passed = kkt_.holds(trial_x_, trial_y_, tolerance) && kkt_.explains(trial_x_);
      if (passed) left = std::max(left, kkt_.snap(trial_x_, tolerance));
      if (passed && left < least) {
        if (least == kInf && kkt_.curvature_is_lost(trial_x_)) break;
        least = left;
        copy(x_, trial_x_, form_.n), copy(y_, trial_y_, form_.m);
        kkt_.flush(x_, y_, tolerance);
      }
      if (passed || !(attempt == 0 && kkt_.reconcile(tolerance))) ++level;
    }
    const bool solved = least < kInf;
    const double sign = solved ? 1 : std::nan("");
    for (int64_t j = 0; j < form_.n; ++j) x[j] = sign * of_variable(j) * s_.variables[j] * x_[j];
    for (int64_t i = 0; i < form_.m; ++i) {
      y[i] = sign * of_row(i) * s_.rows[i] / s_.cost[s_.row_block[i]] * y_[i];
    }
    return solved;
  }

  // Whether the next solve can begin with the present sparse factor, and what that occupies.
  bool is_reusable() const { return level_ == 0 && form_.augmented(); }
  size_t bytes() { return form_.sparse_bytes(); }

  Helpers helpers;  // those of the present call

 private:
  int level_ = -1;  // of the present factor
  Matrices form_;
  Scaling s_;
  Kkt kkt_;
  double *x_, *y_, *trial_x_, *trial_y_, *sizes_;
};

}  // namespace jaxopt_suite::qp
