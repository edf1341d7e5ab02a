// A scaled QP with its stopping test: the counterpart of qp/_problem.py and of
// qp/_optimality.py, which explain the formulas.
#pragma once

#include "qp_scaling.h"

namespace jaxopt_suite::qp {

// The values of jaxopt_suite.Status.
enum Status : int32_t {
  kRunning = -1, kSolved = 0, kMaxSteps = 2, kStalled, kInfeasible, kUnbounded, kNonConvex,
  kNonFinite, kInvalidInput
};

// A row's state is 0 or one of these, negated on the lower side of its interval.
constexpr int32_t kActive = 1, kSaturated = 2;

// The entries of a point's residuals and errors.
enum Condition { kPrimal, kDual, kGap };

inline double finite_or_zero(double x) { return std::isfinite(x) ? x : 0; }

// The methods swap these, which exchanges their memory.
struct Point {
  Point(Arena& arena, int64_t n, int64_t m)
      : x(arena.take(n)), y(arena.take(m)), rows(arena.take(m)), violation(arena.take(m)),
        states(arena.take<int32_t>(m)) {}

  double error() const { return std::max({errors[kPrimal], errors[kDual], errors[kGap]}); }
  double merit() const { return std::max({relative[kPrimal], relative[kDual], relative[kGap]}); }
  bool passes() const { return error() <= 1 && !doubtful; }
  void forget() { errors[kPrimal] = relative[kPrimal] = kInf; }

  bool beats(const Point& other) const {
    if (passes() != other.passes()) return passes();
    return std::min(error(), other.error()) <= 1 ? error() <= other.error() : merit() <= other.merit();
  }

  double *x, *y, *rows, *violation;
  int32_t* states;
  double residuals[3] = {}, relative[3] = {}, errors[3] = {};  // primal, dual, complementarity
  double quadratic = 0;  // x'Px / 2, in the user's units
  bool doubtful = false;
  bool overpriced = false;  // whether the excess that a loose tolerance excuses is worth much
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
        row_unit(arena.take(m)), x_cost(arena.take(n)), row_cost(arena.take(m)),
        sizes_(arena.take<Sizes>(n + 1)), Px_(arena.take(n)), Cty_(arena.take(n)),
        row_terms_(arena.take(m)), gradient_terms_(arena.take(n)), failed_rows_(arena.take(m)),
        failed_entries_(arena.take(n)), inactive_(arena.take(m)), cleaned_(arena, n, m) {}

  // Brings each block's x and multipliers near 1. With several blocks, this rescales P.
  template <class T>
  void scale(const Scaling& s, const T* given_q, const T* given_lower, const T* given_upper) {
    std::fill_n(sizes_, s.blocks, Sizes{});
    for (int64_t j = 0; j < n; ++j) {
      q[j] = s.cost[s.variable_block[j]] * s.variables[j] * given_q[j];
      Sizes& own = sizes_[s.variable_block[j]];
      own.gradient = std::max(own.gradient, std::abs(q[j]));
      if (form.P.diagonal(j) > 0) own.unbounded = std::max(own.unbounded, std::abs(q[j]));
    }
    for (int64_t i = 0; i < m; ++i) {
      lower[i] = s.rows[i] * given_lower[i], upper[i] = s.rows[i] * given_upper[i];
      Sizes& own = sizes_[s.row_block[i]];
      own.length = std::max({own.length, lower[i], -upper[i]});
      for (const double bound : {std::abs(lower[i]), std::abs(upper[i])}) {
        if (bound == 0 || bound == kInf) continue;
        own.nearest = std::min(own.nearest, bound), own.allowed = std::max(own.allowed, bound);
      }
    }
    form.curvature = 0;
    for (int32_t k = 0; k < s.blocks; ++k) {
      auto& [length, gradient, allowed, nearest, curvature, unbounded] = sizes_[k];
      const double limit = allowed > 0 ? clip(1, nearest, allowed) : unbounded;
      const double guess = s.curvature[k] ? std::min(gradient, limit) : limit;
      length = std::max(length, guess), length = power_of_two(length > 0 ? length : 1);
      gradient = std::max(gradient, s.curvature[k] * length),
      gradient = power_of_two(gradient > 0 ? gradient : 1);
      form.curvature = std::max(form.curvature, curvature = s.curvature[k] * length / gradient);
    }
    for (int64_t j = 0; j < n; ++j) {
      const Sizes& own = sizes_[s.variable_block[j]];
      q[j] /= own.gradient, x_unit[j] = own.length * s.variables[j];
      x_cost[j] = own.length * (own.gradient / s.cost[s.variable_block[j]]);
      Px_[j] = own.curvature > 0 ? own.curvature / form.curvature : 1;
    }
    for (int64_t i = 0; i < m; ++i) {
      const Sizes& own = sizes_[s.row_block[i]];
      lower[i] /= own.length, upper[i] /= own.length, row_unit[i] = own.length / s.rows[i];
      row_cost[i] = own.length * (own.gradient / s.cost[s.row_block[i]]);
    }
    form.weigh_rows_of_p(Px_);
  }

  // Fills in a point from its x and y. An error under `enough` may be an overestimate.
  void measure(Point& p, double enough = 0.1) {
    for (int64_t i = 0; i < m; ++i) p.y[i] = admissible(i, p.y[i], penalty[i]);
    if (rounds_to_single) {
      for (int64_t j = 0; j < n; ++j) p.x[j] = float(p.x[j]);
      for (int64_t i = 0; i < m; ++i) p.y[i] = float(p.y[i]);
    }
    zero(p.x + n, padded(n) - n);
    if (!evaluate(p, enough)) return;
    copy(cleaned_.x, p.x, n), copy(cleaned_.y, p.y, m);
    for (int pass = 0; pass < c_.cleaning_passes; ++pass) {
      form.magnitudes(failed_entries_, failed_rows_, row_terms_, gradient_terms_);
      for (int64_t i = 0; i < m; ++i) row_terms_[i] += inactive_[i];
      clean(cleaned_.x, gradient_terms_, n), clean(cleaned_.y, row_terms_, m);
      if (!evaluate(cleaned_, enough)) break;
    }
    if (cleaned_.error() <= 1) std::swap(p, cleaned_);
  }

  double multiplier_update(int64_t i, double row, double y, double rho) const {
    return std::max(y + rho * (row - upper[i]), 0.0) +
           std::min(y + rho * (row - lower[i]), 0.0);
  }

  double admissible(int64_t i, double y, double limit) const {
    return clip(y, lower[i] > -kInf ? -limit : 0, upper[i] < kInf ? limit : 0);
  }

  double support(int64_t i, double y) const { return y == 0 ? 0 : y * (y > 0 ? upper[i] : lower[i]); }
  double bound(int64_t i, int32_t state) const { return state > 0 ? upper[i] : lower[i]; }
  // Float32 data needs no such test in double precision, and its rounding opens a gap.
  bool tests_gap() const { return exact && c_.rounding == kRounding; }
  bool hard(int64_t i) const { return penalty[i] == kInf; }
  bool equality(int64_t i) const { return lower[i] == upper[i]; }

  // The multiplier of a row that is not active.
  double fixed(int64_t i, int32_t state) const {
    return state == 0 ? 0 : state > 0 ? penalty[i] : -penalty[i];
  }

  Matrices& form;
  const int64_t n, m;
  double *q, *lower, *upper, *penalty, *x_unit, *row_unit;
  double *x_cost, *row_cost;  // the unit of the objective, in each one's block
  double rtol = 0, atol = 0;
  double floor = 0;
  bool exact = false;             // whether the tolerances are the default ones
  bool rounds_to_single = false;  // whether a point is tested as float32 returns it

 private:
  struct Sizes {
    double length = 0, gradient = 0, allowed = 0, nearest = kInf, curvature = 0, unbounded = 1;
  };

  static constexpr double kTiny = 1e-290;

  double negligible() const { return c_.negligible_terms * std::max(rtol, 1e-7); }

  void clean(double* values, const double* marks, int64_t count) const {
    const double limit = negligible() * std::max(largest(values, count), 1.0);
    for (int64_t k = 0; k < count; ++k) values[k] *= marks[k] == 0 || std::abs(values[k]) > limit;
  }

  // Returns whether the point fails, but only in conditions whose terms are all negligible.
  bool evaluate(Point& p, double enough) {
    form.jvp(p.x, p.rows);
    form.hvp(p.x, Px_);
    zero(Cty_, n);
    form.add_vjp(p.y, Cty_);
    // The sums are no larger than their terms, so passing with them spares those.
    for (int64_t i = 0; i < m; ++i) row_terms_[i] = std::abs(p.rows[i]);
    for (int64_t j = 0; j < n; ++j) gradient_terms_[j] = std::abs(Px_[j]) + std::abs(Cty_[j]);
    judge(p);
    if (p.error() <= enough && largest(p.violation, m) == 0) return false;
    if (rtol == 0 && p.merit() > 1e3 * kEps && form.augmented()) return false;  // they would not count
    form.magnitudes(p.x, p.y, row_terms_, gradient_terms_);
    return judge(p);
  }

  bool judge(Point& p) {
    zero(p.residuals, 3), zero(p.relative, 3), zero(p.errors, 3);
    const auto note = [&](int kind, double residual, double unit, double error) {
      p.residuals[kind] = std::max(p.residuals[kind], residual * unit);
      p.relative[kind] = std::max(p.relative[kind], residual);
      p.errors[kind] = std::max(p.errors[kind], error);
    };
    const double size = std::max(largest(p.x, n), 1.0), y_size = std::max(largest(p.y, m), 1.0);
    double support_sum = 0, gap = 0, failed_row = 0, failed_pair = 0, failed_entry = 0, extent = 1;
    double price = 0, soft_price = 0;  // of the excess that the tolerance excuses, at its multipliers
    double of_rows = 0, of_objective = 0;  // the terms of y'C x, and of x'(P x + q)
    // Whether x is far, or a row needs more tolerance than usual terms would give it.
    bool strained = rtol > 0 && size > c_.oversize;
    double user_gap = 0, user_terms = 0, user_cost = 0;  // in the user's units
    for (int64_t i = 0; i < m; ++i) {
      const double row = p.rows[i], y = p.y[i];
      const double tolerance =
          atol / row_unit[i] + rtol * row_terms_[i] + floor * std::min(size, c_.floor_size) + kTiny;
      const double excess = row - clip(row, lower[i], upper[i]);
      const double slack = y == 0 ? 0 : std::max(y > 0 ? upper[i] - row : row - lower[i], 0.0);
      const double w = penalty[i] - (excess > 0 ? y : -y);
      const auto error = [&](double distance, double partner) {
        if (distance == 0) return 0.0;
        return distance / std::max(tolerance, (atol + kTiny) / (partner * row_cost[i]));
      };
      const double outside = error(std::abs(excess), w), inside = error(slack, std::abs(y));
      p.violation[i] = std::abs(excess) > tolerance ? excess : 0;
      strained |= hard(i) && std::abs(excess) > atol / row_unit[i] + rtol * c_.usual_terms;
      if (hard(i)) note(kPrimal, std::abs(excess), row_unit[i], outside);
      (hard(i) ? price : soft_price) += std::abs(y * (excess - p.violation[i]));
      note(kGap, 0, 0, hard(i) ? inside : std::max(inside, outside));
      inactive_[i] = inside > 1 && std::abs(y) < slack;
      failed_pair = std::max(failed_pair, inactive_[i] * std::abs(y));
      extent = std::max(extent, std::abs(row - excess));
      if ((failed_rows_[i] = std::max(inside, outside) > 1 && !inactive_[i])) {
        failed_row = std::max({failed_row, row_terms_[i], slack + std::abs(excess)});
      }
      const double paid = hard(i) ? 0 : penalty[i] * std::abs(p.violation[i]);
      const double term = support(i, y) - y * row + paid;
      support_sum += support(i, y), gap += term, user_gap += term * row_cost[i];
      user_terms += std::abs(y) * row_terms_[i] * row_cost[i], of_rows += std::abs(y) * row_terms_[i];

      const bool saturated = std::abs(y) >= penalty[i] || w < std::abs(p.violation[i]);
      const bool active = equality(i) || (y != 0 && slack <= std::max(tolerance, std::abs(y)));
      p.states[i] = (y < 0 ? -1 : 1) * (saturated ? kSaturated : active ? kActive : 0);
    }

    double quadratic = 0, linear = 0, gradient_size = 1;
    p.quadratic = 0;
    for (int64_t j = 0; j < n; ++j) {
      const double residual = Px_[j] + q[j] + Cty_[j], unit = x_cost[j] / x_unit[j];
      const double terms = gradient_terms_[j] + std::abs(q[j]), weight = p.x[j] * x_cost[j];
      const double allowed = rtol * terms + (q[j] == 0 ? floor * std::min(y_size, c_.floor_size) : 0);
      const double error = std::abs(residual) * unit / (atol + allowed * unit + kTiny);
      note(kDual, std::abs(residual), unit, error);
      if ((failed_entries_[j] = error > 1)) failed_entry = std::max(failed_entry, terms);
      gradient_size = std::max({gradient_size, std::abs(Px_[j]), std::abs(Cty_[j])});
      quadratic += p.x[j] * Px_[j], linear += p.x[j] * q[j], gap += p.x[j] * residual;
      of_objective += std::abs(p.x[j]) * (std::abs(Px_[j]) + std::abs(q[j]));
      p.quadratic += weight * Px_[j] / 2, user_cost += weight * q[j];
      user_gap += weight * residual, user_terms += std::abs(weight) * terms;
    }
    const double cost = std::max({std::abs(quadratic), std::abs(linear), std::abs(support_sum)});
    user_gap = std::abs(user_gap) + 2 * kEps * std::max(2 * p.quadratic, std::abs(user_cost));
    p.residuals[kGap] = user_gap;
    if (atol > 0) p.errors[kGap] = std::max(p.errors[kGap], user_gap / (atol + rtol * user_terms));
    // Where a row's terms cancel, a loose rtol of them can be more than all that the row is about.
    const double fair = rtol > c_.rtol ? std::max(c_.doubtful_gap, rtol) * of_objective + c_.usual_terms * rtol : kInf;
    if (price > fair) p.errors[kPrimal] = std::max(p.errors[kPrimal], 2.0);
    p.overpriced = price + soft_price > fair;
    p.relative[kPrimal] /= extent, p.relative[kDual] /= gradient_size;
    p.relative[kGap] = std::abs(gap) / std::max(cost, 1.0);
    // Under an ill-conditioned P the terms excuse a large error in x, which the gap still shows.
    if (tests_gap()) p.errors[kGap] = std::max(p.errors[kGap], p.relative[kGap] / c_.gap);
    for (double& error : p.errors) error = std::min(error, 1e300);
    if (!std::isfinite(gap)) p.forget();
    p.doubtful = !form.definite && (exact || strained || (user_gap > atol && std::abs(gap) > c_.doubtful_gap * cost));
    p.doubtful |= exact && y_size > c_.oversize * gradient_size;
    // Double precision can solve rows that only their rounding parts, in any scaling.
    p.doubtful |= exact && of_objective > 0 && of_rows > 10 * c_.oversize * of_objective;
    const double worst = std::max({failed_row / size, failed_pair / y_size, failed_entry / gradient_size});
    return worst > 0 && worst <= negligible();
  }

  const Constants& c_ = form.constants;
  Sizes* sizes_;
  double *Px_, *Cty_, *row_terms_, *gradient_terms_, *failed_rows_, *failed_entries_, *inactive_;
  Point cleaned_;
};

}  // namespace jaxopt_suite::qp
