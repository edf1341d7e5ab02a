// A scaled QP with its stopping test and its certificates: the twin of the second half
// of qp/_problem.py and of qp/_optimality.py, which explain the formulas.
#pragma once

#include "qp_matrices.h"

namespace jaxopt_suite::qp {

// The values of jaxopt_suite.Status.
enum Status : int32_t {
  kRunning = -1, kSolved = 0, kMaxSteps = 2, kStalled, kInfeasible, kUnbounded, kNonConvex,
  kNonFinite, kInvalidInput
};

// A row's state is 0 or one of these, negated on the lower side of its interval.
constexpr int32_t kHeld = 1, kSaturated = 2;
constexpr double kLeastShare = 1e-3;

inline double finite_or_zero(double x) { return std::isfinite(x) ? x : 0; }

// The engines swap these, which exchanges their memory.
struct Point {
  Point(Arena& arena, int64_t n, int64_t m)
      : x(arena.take(n)), y(arena.take(m)), rows(arena.take(m)), violation(arena.take(m)) {}

  double error() const { return std::max({errors[0], errors[1], errors[2]}); }

  double *x, *y, *rows, *violation;
  double residuals[3] = {}, errors[3] = {};  // primal, dual and gap
  double objective = 0, pull = 0, dual = 0;
};

struct Budget {
  int32_t steps, limit;
  bool spent() const { return steps >= limit; }
};

class Problem {
 public:
  Problem(Arena& arena, Matrices& form)
      : form(form), n(form.n), m(form.m), q(arena.take(n)), lower(arena.take(m)),
        upper(arena.take(m)), penalty(arena.take(m)), x_unit(arena.take(n)),
        row_unit(arena.take(m)), curve_(arena.take(n)),
        push_(arena.take(n)), work_(arena.take(m)), row_terms_(arena.take(m)),
        dual_terms_(arena.take(n)) {}

  template <class T>
  void scale(const T* given_q, const T* given_lower, const T* given_upper) {
    double demanded = 0, allowed = 0;
    for (int64_t j = 0; j < n; ++j) q[j] = form.cost * form.variable_scale[j] * given_q[j];
    for (int64_t i = 0; i < m; ++i) {
      lower[i] = form.row_scale[i] * given_lower[i];
      upper[i] = form.row_scale[i] * given_upper[i];
      demanded = std::max({demanded, lower[i], -upper[i]});
      allowed = std::max(
          {allowed, std::abs(finite_or_zero(lower[i])), std::abs(finite_or_zero(upper[i]))});
    }
    const double pull = largest(q, n);
    const double guess = std::min({form.curved ? pull : 1, allowed > 0 ? allowed : 1, 1.0});
    double length = std::max(demanded, guess);
    length = power_of_two(length > 0 ? length : 1);
    double force = std::max(pull, form.curved * length);
    force = power_of_two(force > 0 ? force : 1);
    form.curvature = form.curved * length / force;
    cost_unit = length * (force / form.cost);
    for (int64_t j = 0; j < n; ++j) q[j] /= force, x_unit[j] = length * form.variable_scale[j];
    for (int64_t i = 0; i < m; ++i) {
      lower[i] /= length, upper[i] /= length, row_unit[i] = length / form.row_scale[i];
    }
  }

  // Fills in a point from its x and y, after rounding those to the caller's dtype.
  void measure(Point& p) {
    const Precision& precision = form.precision;
    for (int64_t i = 0; i < m; ++i) p.y[i] = admissible(i, p.y[i], penalty[i]);
    if (precision.eps > kEps) {
      for (int64_t j = 0; j < n; ++j) p.x[j] = float(p.x[j]);
      for (int64_t i = 0; i < m; ++i) p.y[i] = float(p.y[i]);
    }
    zero(p.x + n, padded(n) - n);
    form.rows(p.x, p.rows);
    form.hessian(p.x, curve_);
    zero(push_, n);
    form.add_columns(p.y, push_);
    // The sums are no larger than their terms, so passing with them spares those.
    for (int64_t i = 0; i < m; ++i) row_terms_[i] = std::abs(p.rows[i]);
    for (int64_t j = 0; j < n; ++j) {
      dual_terms_[j] = std::abs(curve_[j]) + std::abs(q[j]) + std::abs(push_[j]);
    }
    judge(p);
    if (p.error() <= 0.1 && largest(p.violation, m) == 0) return;
    find_terms(p);
    judge(p);
  }

  // Whether dy proves that the hard rows conflict.
  bool proves_conflict(const double* dy, const double* rows) {
    double margin = 0;
    for (int64_t i = 0; i < m; ++i) {
      work_[i] = admissible(i, dy[i], penalty[i] == kInf ? kInf : 0);
      const double tolerance = atol / row_unit[i] + rtol * (kLeastShare + std::abs(rows[i]));
      margin -= support(i, work_[i]) + tolerance * std::abs(work_[i]);
    }
    if (!(margin > 0)) return false;
    zero(push_, n);
    form.add_columns(work_, push_);
    return margin > form.precision.radius * largest(push_, n);
  }

  // The status after a step to p, which may itself prove that there is no solution.
  Status verdict(const Point& p, const double* dx, const double* dy) {
    if (p.error() <= 1) return kSolved;
    if (p.error() == kInf) return kStalled;
    if (proves_conflict(dy, p.rows)) return kInfeasible;
    const double doubt = 10 * form.precision.rtol;
    double fall = -doubt * kLeastShare * largest(dx, n);
    for (int64_t j = 0; j < n; ++j) fall -= q[j] * dx[j] + doubt * std::abs(q[j] * dx[j]);
    if (definite || !(fall > 0)) return kRunning;
    form.rows(dx, work_);
    form.P.multiply(dx, curve_);
    double resistance = largest(curve_, n);
    for (int64_t i = 0; i < m; ++i) {
      const double outward = std::abs(admissible(i, work_[i], kInf));
      if (penalty[i] == kInf) resistance = std::max(resistance, outward);
      else fall -= penalty[i] * outward;
    }
    return fall > form.precision.radius * resistance ? kUnbounded : kRunning;
  }

  double force(int64_t i, double row, double y, double stiffness) const {
    return std::max(y + stiffness * (row - upper[i]), 0.0) +
           std::min(y + stiffness * (row - lower[i]), 0.0);
  }

  int32_t classify(int64_t i, double row, double y) const {
    const double pushed = force(i, row, y, 1);
    if (pushed == 0 && lower[i] != upper[i]) return 0;
    return (pushed < 0 ? -1 : 1) * (std::abs(pushed) >= penalty[i] ? kSaturated : kHeld);
  }

  double bound(int64_t i, int32_t state) const { return state > 0 ? upper[i] : lower[i]; }

  // The multiplier of a row that is not held.
  double fixed(int64_t i, int32_t state) const {
    return state == 0 ? 0 : state > 0 ? penalty[i] : -penalty[i];
  }

  Matrices& form;
  const int64_t n, m;
  double *q, *lower, *upper, *penalty, *x_unit, *row_unit;
  double cost_unit = 1, rtol = 0, atol = 0;
  bool definite = false;

 private:
  void find_terms(const Point& p) {
    zero(row_terms_, m), zero(dual_terms_, n);
    form.P.add_magnitudes(p.x, nullptr, dual_terms_, nullptr, n);
    for (int64_t j = 0; j < n; ++j) dual_terms_[j] = form.curvature * dual_terms_[j] + std::abs(q[j]);
    form.C.add_magnitudes(p.x, p.y, row_terms_, dual_terms_, n);
    for (int64_t i = form.stored, j = 0; i < m; ++i, ++j) {
      row_terms_[i] = std::abs(p.x[j]), dual_terms_[j] += std::abs(p.y[i]);
    }
  }

  double allowed(double own, double most) const {
    return rtol * std::min(most, own + kLeastShare * most);
  }

  void judge(Point& p) {
    const double noise = std::min(rtol, form.precision.noise), tiny = 1e-300;
    const double floor = std::min(rtol, form.precision.floor);
    double size = 0, pull = 0, given_size = 0, given_pull = 0;
    for (int64_t j = 0; j < n; ++j) {
      const double term = std::max({std::abs(curve_[j]), std::abs(push_[j]), std::abs(q[j])});
      size = std::max(size, std::abs(p.x[j])), pull = std::max(pull, term);
      given_size = std::max(given_size, std::abs(p.x[j]) * x_unit[j]);
      given_pull = std::max(given_pull, term / x_unit[j]);
    }
    zero(p.residuals, 3), zero(p.errors, 3);
    const auto note = [&](int kind, double residual, double unit, double tolerance) {
      p.residuals[kind] = std::max(p.residuals[kind], std::abs(residual) * unit);
      p.errors[kind] = std::max(p.errors[kind], std::abs(residual) / (tolerance + tiny));
    };

    const double extent = std::max(size, largest(p.rows, m));
    double bound = 0, slack = 0, rounding = 0;
    for (int64_t i = 0; i < m; ++i) {
      const double own = i < form.stored ? extent : std::min(extent, given_size / row_unit[i]);
      const double row_noise = noise * row_terms_[i] + floor * (1 + size);
      const double tolerance = atol / row_unit[i] + allowed(row_terms_[i], own) + row_noise;
      const double excess = p.rows[i] - clip(p.rows[i], lower[i], upper[i]);
      p.violation[i] = std::abs(excess) > tolerance ? excess : 0;
      if (penalty[i] == kInf) note(0, excess, row_unit[i], tolerance);
      else slack += penalty[i] * std::abs(p.violation[i]);
      const double term = support(i, p.y[i]);
      bound += term, slack += term - p.y[i] * p.rows[i];
      rounding += std::abs(p.y[i]) * row_noise;
    }

    const double drive = largest(q, n);
    const double least = drive > 0 ? floor * drive : noise;
    const double common = floor * (form.curvature * size + largest(p.y, m));
    double quadratic = 0, linear = 0, stationary = 0;
    p.dual = 0;
    for (int64_t j = 0; j < n; ++j) {
      const double dual = curve_[j] + q[j] + push_[j], unit = cost_unit / x_unit[j];
      const double dual_noise = least + std::min(noise * dual_terms_[j] + common, 0.01 * pull);
      const double most = std::min(pull, given_pull * x_unit[j]);
      note(1, dual, unit, atol / unit + allowed(dual_terms_[j], most) + dual_noise);
      p.dual = std::max(p.dual, std::abs(dual));
      quadratic += p.x[j] * curve_[j], linear += p.x[j] * q[j];
      stationary += p.x[j] * dual, rounding += std::abs(p.x[j]) * dual_noise;
    }
    const double cost = std::max({std::abs(quadratic), std::abs(linear), std::abs(bound)});
    const double gap = std::abs(stationary + slack) + 2 * kEps * cost;
    note(2, gap, cost_unit, atol / cost_unit + rtol * cost + rounding);
    for (double& error : p.errors) error = std::isfinite(gap) ? std::min(error, 1e300) : kInf;
    p.objective = quadratic / 2 + linear, p.pull = pull;
  }

  double admissible(int64_t i, double y, double limit) const {
    return clip(y, lower[i] > -kInf ? -limit : 0, upper[i] < kInf ? limit : 0);
  }
  double support(int64_t i, double y) const { return y == 0 ? 0 : y * (y > 0 ? upper[i] : lower[i]); }

  double *curve_, *push_, *work_, *row_terms_, *dual_terms_;
};

}  // namespace jaxopt_suite::qp
