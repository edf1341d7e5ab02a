// The optimality conditions for a known set of active rows: the counterpart of qp/_kkt.py.
#pragma once

#include "qp_problem.h"

namespace jaxopt_suite::qp {

// Solves P x + C'y = f and C x - delta y = g. A row of infinite delta keeps its y.
class Kkt {
 public:
  // The normal equations bear only a narrow ratio of the two regularizations, so each level
  // suits another ratio of the multipliers to x.
  static constexpr int kLevels = 5;
  static constexpr double kRatios[kLevels] = {1, 1e4, 1e-4, 1e8, 1e-8};
  static constexpr double kIterativeRegularization = 1e-2;  // with less, CG is too slow

  Kkt(Arena& arena, Matrices& form)
      : delta(arena.take(form.m)), f(arena.take(form.n)), g(arena.take(form.m)), form_(form),
        n_(form.n), m_(form.m), weights_(arena.take(m_)), dual_(arena.take(n_)),
        primal_(arena.take(m_)), work_(arena.take(m_)), row_terms_(arena.take(m_)),
        gradient_terms_(arena.take(n_)), flushed_(arena.take(n_)) {}

  void factor(int level) {
    const double ratio = kRatios[level] * size();
    const double dual = form_.iterates() ? kIterativeRegularization / size() : kDualRegularization / ratio;
    for (int64_t i = 0; i < m_; ++i) weights_[i] = 1 / (delta[i] + dual);
    // Without pivoting, the augmented system needs more.
    shift_ = c_.regularization / (form_.augmented() ? 1 : 100) * std::min(ratio, size());
    form_.factor(shift_, weights_);
  }

  // Iterative refinement of x and y, for as long as that helps. Returns what is `unresolved`.
  double solve(double* x, double* y, double tolerance = kRounding) {
    double last = kInf;
    for (int count = 0;; ++count) {
      find_residuals(x, y);
      if (count > 0 || largest(x, n_) > 0) {
        form_.magnitudes(x, y, row_terms_, gradient_terms_);
        const double left = unresolved(x, y, tolerance, tolerance);
        if (left == 0 || count == c_.refinements || (count > 2 && !(left < c_.progress * last)))
          return left;
        last = left;
      }
      correct(x, y);
    }
  }

  // Some steps of it. Where f and g are 0, this is inverse iteration towards the null space.
  void iterate(double* x, double* y, int count) {
    while (count--) find_residuals(x, y), correct(x, y);
  }

  // After `solve`: whether every equation holds to a fraction of its own terms.
  bool holds(const double* x, const double* y, double tolerance) const {
    const double given = std::max(largest(f, n_), size() * largest(g, m_));
    const double total = std::accumulate(dual_, dual_ + n_, 0.0);
    return std::isfinite(total) && unresolved(x, y, tolerance, kRounding) == 0 &&
           largest(dual_, n_) <= 0.01 * given;
  }

  // Whether g or the curvature accounts for the size of x, and not a drift along a flat direction.
  bool explains(const double* x) {
    form_.hvp(x, flushed_);
    const double energy = std::inner_product(x, x + n_, flushed_, 0.0), length = largest(x, n_);
    const double least = 100 * c_.rounding * length;
    return length <= 1 || largest(g, m_) >= least || energy >= least;
  }

  // After `solve`: whether x rests on a curvature that cancelling multipliers hide.
  bool curvature_is_lost(const double* x) {
    for (int64_t j = 0; j < n_; ++j) {
      const double own = form_.P.diagonal(j) * std::abs(x[j]);
      const bool hidden = own > 0 && own < 10 * kRounding * gradient_terms_[j];
      dual_[j] = flushed_[j] = hidden ? std::sin(std::pow(j + 1.0, 1.5)) : 0;
    }
    if (largest(dual_, n_) == 0) return false;
    form_.solve(dual_);
    return shift_ * std::inner_product(dual_, dual_ + n_, flushed_, 0.0) > 1e-3;
  }

  // After `solve`: puts each variable with an active bound exactly there. Its noise may be what
  // met another row, so this returns the largest error among rows whose terms are no noise.
  double snap(double* x, double tolerance) {
    for (int64_t j = 0, i = form_.stored; i < m_; ++j, ++i) {
      if (delta[i] == 0) x[j] = g[i];
    }
    const double floor = 1e3 * row_floor(x, kRounding);
    double found = 0;
    form_.jvp(x, work_);
    for (int64_t i = 0; i < form_.stored; ++i) {
      const double error = std::abs(g[i] - work_[i]), terms = row_terms_[i] + std::abs(g[i]);
      if (delta[i] == 0 && terms > floor && error > tolerance * terms) found = std::max(found, error);
    }
    return found;
  }

  // After `solve`: the regularization leaves noise in an x that the rows fix. With g = 0 that
  // noise is all there is of such entries.
  void flush(double* x, const double* y, double tolerance) {
    if (largest(g, m_) > 0) return;
    const double floor = kRounding * largest(gradient_terms_, n_) / size();
    for (int64_t j = 0; j < n_; ++j) flushed_[j] = std::abs(x[j]) <= floor ? 0 : x[j];
    if (std::equal(x, x + n_, flushed_)) return;
    find_residuals(flushed_, y);
    if (holds(flushed_, y, tolerance)) copy(x, flushed_, n_);
  }

  // After `solve`: if dependent rows ask for different things, makes g their compromise.
  bool reconcile(double tolerance) {
    if (largest(g, m_) == 0) return false;
    for (int64_t i = 0; i < m_; ++i) work_[i] = weights_[i] * primal_[i];
    zero(gradient_terms_, n_);
    form_.add_vjp(work_, gradient_terms_);
    if (!(largest(gradient_terms_, n_) < tolerance * largest(work_, m_))) return false;
    for (int64_t i = 0; i < m_; ++i) g[i] -= primal_[i];
    return true;
  }

  const double* weights() const { return weights_; }

  double *delta, *f, *g;
  double negligible = 0;  // a right-hand side under this fraction of the noise counts as 0

 private:
  double size() const { return form_.curvature > 0 ? form_.curvature : 1; }

  void find_residuals(const double* x, const double* y) {
    form_.hvp(x, dual_);
    form_.add_vjp(y, dual_);
    form_.jvp(x, primal_);
    for (int64_t j = 0; j < n_; ++j) dual_[j] = f[j] - dual_[j];
    for (int64_t i = 0; i < m_; ++i) {
      primal_[i] = delta[i] < kInf ? g[i] - primal_[i] + delta[i] * y[i] : 0;
    }
  }

  void correct(double* x, double* y) {
    for (int64_t i = 0; i < m_; ++i) work_[i] = weights_[i] * primal_[i];
    form_.solve(dual_, work_, work_);
    for (int64_t j = 0; j < n_; ++j) x[j] += dual_[j];
    for (int64_t i = 0; i < m_; ++i) y[i] += weights_[i] * (work_[i] - primal_[i]);
  }

  double row_floor(const double* x, double noise) const {
    return noise * std::max(largest(x, n_), c_.coupling * largest(gradient_terms_, n_) / size());
  }

  // The largest residual among the equations that miss the tolerance.
  double unresolved(const double* x, const double* y, double tolerance, double noise) const {
    const double length = largest(x, n_), gradient = largest(gradient_terms_, n_);
    const double of_rows = row_floor(x, noise);
    const double gradient_floor = noise * std::max(gradient, c_.coupling * length * size());
    double found = 0;
    const auto note = [&](double residual, double terms, double given, double floor) {
      const double allowed = tolerance * (terms + std::abs(given)) + (std::abs(given) <= negligible * floor ? floor : 0);
      if (std::abs(residual) > allowed) found = std::max(found, std::abs(residual));
    };
    for (int64_t j = 0; j < n_; ++j) note(dual_[j], gradient_terms_[j], f[j], gradient_floor);
    for (int64_t i = 0; i < m_; ++i) {
      note(primal_[i], row_terms_[i] + std::abs(finite_or_zero(delta[i]) * y[i]), g[i], of_rows);
    }
    return found;
  }

  Matrices& form_;
  const Constants& c_ = form_.constants;
  const int64_t n_, m_;
  double shift_ = 0;
  double *weights_, *dual_, *primal_, *work_, *row_terms_, *gradient_terms_, *flushed_;
};

}  // namespace jaxopt_suite::qp
