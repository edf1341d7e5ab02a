// From a method's iterate to a status with proof: the counterpart of qp/_conclusion.py.
#pragma once

#include "qp_polish.h"

namespace jaxopt_suite::qp {

class Conclusion {
 public:
  Conclusion(Arena& arena, Problem& problem)
      : p_(problem), form_(problem.form), n_(p_.n), m_(p_.m), polisher_(arena, form_),
        cone_(arena, form_), found_(arena, n_, m_), x_(arena.take(n_)), y_(arena.take(m_)),
        dx_(arena.take(n_)), dy_(arena.take(m_)), columns_(arena.take(n_)), rows_(arena.take(m_)),
        states_(arena.take<int32_t>(m_)) {}

  // Polishes a point. If that fails, its last step may prove that there is no solution.
  Status from_point(const double* x, const double* y, const int32_t* states, int rounds,
                    Point& best) {
    polisher_.run(p_, x, y, states, std::min(rounds, polisher_.many_rounds()), best);
    if (best.passes()) return p_.exact ? from_solution(best) : kSolved;
    copy(dx_, polisher_.dx, n_), copy(dy_, polisher_.dy, m_);
    double radius = rounds >= polisher_.many_rounds() || best.error() <= 1 ? 0 : 1;
    return from_step(dx_, dy_, radius, best, polisher_.slopes);
  }

  bool settled() const { return polisher_.settled; }

  // The same from a start that may have many rows in the wrong state.
  Status from_guess(Point& best, Budget& budget) {
    std::copy_n(best.states, m_, states_);
    if (!polisher_.settle(p_, x_, y_, states_, budget)) return kRunning;
    return from_point(x_, y_, states_, c_.few_rounds, best);
  }

  // Tries for a certificate if a step rules out all solutions within the radius, which grows
  // if there is none. kUnbounded stands for a descent ray, and promises no feasible point.
  Status from_step(const double* dx, const double* dy, double& radius, const Point& best,
                   bool slopes = false) {
    doubt_ = c_.slope * (slopes ? 0.25 : c_.cancellation);
    const double length = radius * std::max((n_ + m_) / 100.0, 1.0);  // it bounds a 1-norm
    const bool conflict = suggests_conflict(dy, length);
    if (conflict && proves_conflict(best, first_cutoff())) return kInfeasible;
    const bool ray = suggests_ray(dx, length);
    if (ray && proves_ray()) return kUnbounded;
    if (conflict || ray) radius *= c_.radius_growth;
    return kRunning;
  }

  // Whether a point's multipliers are a Farkas vector, once those that are noise count as 0.
  bool from_multipliers(const Point& point) {
    return suggests_conflict(point.y, 0) && proves_conflict(point, c_.floor);
  }

 private:
  // Entries under this fraction of a direction's largest first count as 0.
  double first_cutoff() const { return std::cbrt(c_.regularization * c_.regularization); }

  double margin(const double* y) const {
    double total = 0;
    for (int64_t i = 0; i < m_; ++i) total -= p_.support(i, y[i]);
    return total;
  }

  // The objective's fall along a direction whose rows are in `rows_`.
  double fall(const double* dx) const {
    double total = 0;
    for (int64_t j = 0; j < n_; ++j) total -= p_.q[j] * dx[j] + doubt_ * std::abs(p_.q[j] * dx[j]);
    for (int64_t i = 0; i < m_; ++i) {
      if (!p_.hard(i)) total -= p_.penalty[i] * std::abs(p_.admissible(i, rows_[i], kInf));
    }
    return total;
  }

  // Both leave the direction in x_ and y_.
  bool suggests_conflict(const double* dy, double radius) {
    for (int64_t i = 0; i < m_; ++i) y_[i] = p_.admissible(i, dy[i], p_.hard(i) ? kInf : 0);
    const double gain = margin(y_);
    if (!(gain > 0)) return false;
    zero(x_, n_), zero(columns_, n_), form_.add_vjp(y_, columns_);
    return gain > radius * largest(columns_, n_);
  }

  bool suggests_ray(const double* dx, double radius) {
    if (form_.definite) return false;
    form_.jvp(dx, rows_);
    const double gain = fall(dx);
    if (!(gain > 0)) return false;
    copy(x_, dx, n_), zero(y_, m_), form_.hvp(dx, columns_);
    return gain > radius * std::max(largest(columns_, n_), outward_rate());
  }

  // How fast the direction whose rows are in `rows_` leaves a hard row.
  double outward_rate() const {
    double rate = 0;
    for (int64_t i = 0; i < m_; ++i) {
      if (p_.hard(i)) rate = std::max(rate, std::abs(p_.admissible(i, rows_[i], kInf)));
    }
    return rate;
  }

  // Polishes (x_, y_) on the problem without q and right-hand sides.
  bool solves_cone(double small) {
    const double length = largest(x_, n_), y_size = largest(y_, m_), size = std::max(length, y_size);
    cone_.rtol = c_.certificate;
    for (int64_t j = 0; j < n_; ++j) x_[j] /= size, cone_.x_unit[j] = cone_.x_cost[j] = 1;
    form_.jvp(x_, rows_);
    for (int64_t i = 0; i < m_; ++i) {
      const bool paid = y_size > 0 || std::abs(p_.admissible(i, rows_[i], kInf)) > c_.paid_rate;
      const bool kept = p_.hard(i) || !paid;
      cone_.lower[i] = kept && p_.lower[i] > -kInf ? 0 : -kInf;
      cone_.upper[i] = kept && p_.upper[i] < kInf ? 0 : kInf;
      cone_.penalty[i] = kInf, cone_.row_unit[i] = cone_.row_cost[i] = 1, y_[i] /= size;
      const double shown = y_size > 0 ? y_[i] : cone_.multiplier_update(i, rows_[i], 0, 1);
      const int32_t side = cone_.upper[i] == 0 && !(shown < 0) ? 1 : -1;
      const double slack = side * (cone_.bound(i, side) - rows_[i]);
      const bool active = y_size > 0 ? std::abs(y_[i]) > small : slack < small;
      states_[i] = active || cone_.equality(i) ? side : 0;
    }
    found_.forget();
    if (small < first_cutoff()) {  // the entries are accurate, and may do as they are
      for (int64_t i = 0; i < m_; ++i) found_.y[i] = std::abs(y_[i]) > small ? y_[i] : 0;
      zero(found_.x, n_), cone_.measure(found_);
    }
    if (found_.error() > 1) polisher_.run(cone_, x_, y_, states_, c_.few_rounds, found_, y_size > 0 ? kFarkas : kRay);
    return found_.error() <= 1 && std::max(largest(found_.x, n_), largest(found_.y, m_)) > c_.vanished;
  }

  // Farkas: where C'y = 0, a feasible x would have 0 = y'C x <= support(y).
  bool proves_conflict(const Point& best, double small) {
    if (!solves_cone(small)) return false;
    form_.magnitudes(best.x, found_.y, rows_, columns_);
    const double rtol = std::max(p_.rtol / 2, c_.rounding / 2);
    double allowed = 0;
    for (int64_t i = 0; i < m_; ++i) {
      const double y = std::abs(found_.y[i]);
      if (y == 0) continue;
      allowed += y * p_.atol / p_.row_unit[i] +
                 rtol * std::max(y * rows_[i], std::abs(p_.support(i, found_.y[i])));
    }
    return margin(found_.y) > allowed;
  }

  bool proves_ray() {
    if (!solves_cone(first_cutoff())) return false;
    copy(rows_, found_.rows, m_);
    // The test allows for roundings that all add up, and so passes a slight but real curvature.
    // Only independent ones may explain it, and none in a sparse P: a stencil's is that slight.
    const auto along = form_.curvature_along(found_.x);
    const bool sparse = n_ >= kLeastSparse && along.count < n_ * n_ / 10.0;
    // A long stencil of high order has a curvature under even the rounding of that sum.
    if (sparse && along.stiffening && along.variables >= kLeastSparse &&
        std::pow(along.variables, along.touched / along.variables - 1) > c_.stencil_condition)
      return false;
    const double excess = sparse ? std::abs(along.sum) : along.sum - c_.certificate / 3 * along.norm;
    return fall(found_.x) > 0 && excess <= c_.certificate * c_.certificate * along.sizes + kRounding * along.norm;
  }

  // In double precision, a ray that rounding has curved ends at a far solution. The ray is that
  // solution, or the flat part that the polish removed. Its slope may be too slight to trust.
  Status from_solution(const Point& best) {
    copy(dx_, polisher_.drift, n_);
    const double usual = largest(dx_, n_) > c_.needless_size ? c_.needless_size : c_.oversize;
    if (largest(best.x, n_) <= usual) return kSolved;
    Status status = kSolved;
    for (const double* direction : {best.x, dx_}) {
      doubt_ = c_.slope;
      if (!suggests_ray(direction, 0)) continue;
      if (direction == dx_ && outward_rate() < c_.paid_rate * largest(dx_, n_)) status = kStalled;
      if (!proves_ray()) continue;
      doubt_ *= c_.cancellation, status = kStalled;
      if (fall(found_.x) > 0) return kUnbounded;
    }
    return status;
  }

  Problem& p_;
  Matrices& form_;
  const Constants& c_ = form_.constants;
  const int64_t n_, m_;
  Polisher polisher_;
  Problem cone_;
  Point found_;
  double *x_, *y_, *dx_, *dy_, *columns_, *rows_;
  int32_t* states_;
  double doubt_ = 0;  // the fraction of its terms that a fall must exceed
};

}  // namespace jaxopt_suite::qp
