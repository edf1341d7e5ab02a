// The matrices of a QP: products, and the Newton system of every method.
// The counterpart of qp/_forms.py.
//
// All of the QP solver computes in double precision, also for float32 data.
#pragma once

#include "qp_cholesky.h"

namespace jaxopt_suite::qp {

// qp/_constants.py has the values of these, and explains them. They come with each call.
#define QP_CONSTANTS(X)                                                                          \
  X(rounding) X(rtol) X(certificate) X(slope) X(derivative) X(pivot) X(polish_merit) X(oversize) \
  X(regularization) X(penalty) X(growth) X(scale_limit) X(proximal) X(step_range) X(negligible)  \
  X(relaxation) X(equality_rho) X(free_rho) X(check_every) X(first_review) X(rho_change)         \
  X(steps_for_a_round) X(interior_steps) X(fraction_to_boundary) X(start_shift) X(large_start)   \
  X(progress) X(patience) X(few_rounds) X(most_rounds) X(usual_size) X(needless_size)            \
  X(refinements) X(coupling) X(first_radius) X(radius_growth) X(paid_rate) X(cancellation)       \
  X(vanished) X(penalty_stages) X(usual_terms) X(scaling_passes) X(noise) X(roundoff)            \
  X(safe_pivot) X(floor) X(floor_size) X(negligible_terms) X(cleaning_passes) X(doubtful_gap)

struct Constants {
#define QP_DECLARE(name) double name;
  QP_CONSTANTS(QP_DECLARE)
#undef QP_DECLARE
};

constexpr double kRounding = 4 * kEps;  // of the kernel's own sums, whatever the data's type
// Of a KKT system. It is more than the fallback's, as the kernel forms the normal equations.
constexpr double kDualRegularization = 1e-7;

inline double power_of_two(double x) {
  uint64_t bits;
  x *= 1.4142135623730951;
  std::memcpy(&bits, &x, sizeof x);
  bits = bits >> 52 << 52;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

struct Shape {
  int64_t n, equalities, inequalities;
  bool box;
  int64_t stored() const { return equalities + inequalities; }
  int64_t rows() const { return stored() + (box ? n : 0); }
};

class Matrices {
 public:
  Matrices(Arena& arena, const Linalg& linalg, Shape shape, const Constants& constants)
      : linalg(linalg), constants(constants), shape(shape), n(shape.n), stored(shape.stored()),
        m(shape.rows()), P(arena, linalg, n, n), C(arena, linalg, stored, n),
        system_(arena, linalg, P, C, n),
        of_p_(arena.take(n)), norms_(arena.take(n)) {}

  template <class T>
  void load(const T* p, const T* a, const T* g) {
    constexpr int64_t kStrip = 64;  // of the transpose's rows, which stay in the cache
    for (int64_t first = 0; first < n; first += kStrip) {
      for (int64_t i = 0, last = std::min(first + kStrip, n); i < n; ++i) {
        double* row = P.row(i);
        for (int64_t j = first; j < last; ++j) row[j] = 0.5 * (double(p[i * n + j]) + p[j * n + i]);
        if (last == n) zero(row + n, padded(n) - n);
      }
    }
    for (int64_t i = 0; i < stored; ++i) {
      const T* from = i < shape.equalities ? a + i * n : g + (i - shape.equalities) * n;
      zero(std::copy_n(from, n, C.row(i)), padded(n) - n);
    }
    P.list(), C.list(), system_.forget();
    const auto has_triangle = [=](int64_t down, int64_t across) {
      for (int64_t i = 1; i < n; ++i) {
        for (int64_t j = 0; j < i; ++j) {
          if (p[i * down + j * across] != 0) return true;
        }
      }
      return false;
    };
    triangular = has_triangle(n, 1) != has_triangle(1, n);
  }

  // Scales the rows and columns of P, and those of C. The box stays the identity.
  void rescale(const double* left, const double* variables, const double* rows) {
    P.rescale(left, variables), C.rescale(rows, variables);
  }

  // Whether rounding its entries could explain all of P's negative curvature.
  bool is_convex() {
    for (int64_t j = 0; j < n; ++j) of_p_[j] = inverse_or_one(std::sqrt(P.row(j)[j]));
    zero(norms_, n);
    P.add_magnitudes(of_p_, nullptr, norms_, nullptr);
    // The least fraction of its diagonal that makes P definite, up to Gershgorin's bound.
    for (double fraction = constants.rounding / 2;; fraction *= 4) {
      bool most = true;
      system_.assemble(1, nullptr);
      for (int64_t j = 0; j < n; ++j) {
        if (!(P.row(j)[j] > 0) && norms_[j] > 0) return false;
        const double limit = norms_[j] > 0 ? 2 * constants.rounding * norms_[j] / of_p_[j] : 0;
        most &= fraction * P.row(j)[j] >= limit;
        system_.diagonal(j) += norms_[j] > 0 ? std::min(fraction * P.row(j)[j], limit) : 1;
      }
      lost_ = 4 * fraction;
      if (system_.factor(0, false)) return true;
      if (most) return false;
    }
  }

  bool is_definite() {
    system_.assemble(1, nullptr);
    return system_.factor(constants.pivot, false) && is_regular([&](double* x) { solve(x); });
  }

  // Pivots can hide a singular P, which two steps of inverse iteration reveal.
  template <class Solve>
  bool is_regular(Solve solve_with_p) {
    double size[2] = {};
    for (int64_t j = 0; j < n; ++j) {
      const double fraction = (j + 1) * (j + 1) * 0.6180339887498949;
      of_p_[j] = (fraction - int64_t(fraction) - 0.45) * std::sqrt(P.row(j)[j]);
    }
    for (double& squares : size) {
      solve_with_p(of_p_);
      for (int64_t j = 0; j < n; ++j) {
        squares += of_p_[j] * of_p_[j] * P.row(j)[j], of_p_[j] *= P.row(j)[j];
      }
    }
    return std::sqrt(size[0] / size[1]) > constants.pivot / 4;
  }

  // Sets `of_rows` to |C| |x| and `of_columns` to |P| |x| + |C'| |y|.
  void magnitudes(const double* x, const double* y, double* of_rows, double* of_columns) const {
    zero(of_rows, m), zero(of_columns, padded(n));
    P.add_magnitudes(x, nullptr, of_columns, nullptr);
    for (int64_t j = 0; j < n; ++j) of_columns[j] *= curvature;
    C.add_magnitudes(x, y, of_rows, of_columns);
    for (int64_t i = stored, j = 0; i < m; ++i, ++j) {
      of_rows[i] = std::abs(x[j]), of_columns[j] += std::abs(y[i]);
    }
  }

  void hvp(const double* x, double* out) const {
    P.multiply(x, out);
    for (int64_t j = 0; j < n; ++j) out[j] *= curvature;
  }

  void jvp(const double* x, double* out) const {
    C.multiply(x, out);
    if (shape.box) copy(out + stored, x, n);
  }

  // out += C'y. A NaN would stay in the padding for the next problem, so that is cleared.
  void add_vjp(const double* y, double* out) const {
    C.add_transposed(y, out);
    for (int64_t j = 0; shape.box && j < n; ++j) out[j] += y[stored + j];
    zero(out + n, padded(n) - n);
  }

  // Factors P + shift I + C' diag(weights) C. Callers refine, so lost pivots are raised, and
  // so is the curvature that rounding the data may have cost a singular P.
  void factor(double shift, const double* weights) {
    system_.assemble(curvature, weights);
    const double lost = definite ? 0 : lost_ * curvature;
    for (int64_t j = 0; j < n; ++j) {
      double& entry = system_.diagonal(j);
      entry += lost * P.row(j)[j];
      entry = entry * (1 + 2 * kEps) + shift + (shape.box ? weights[stored + j] : 0);
    }
    system_.factor(kEps, true);
  }

  void solve(double* x) const { system_.solve(x); }

  const Linalg& linalg;
  const Constants constants;
  const Shape shape;
  const int64_t n, stored, m;  // m counts the rows of the box too
  Matrix P, C;
  double curvature = 1;  // multiplies P
  bool definite = false;
  bool triangular = false;  // whether P was given with entries on one side of its diagonal only

 private:
  double lost_ = constants.rounding;  // the fraction of its diagonal that makes P semidefinite
  System system_;
  double *of_p_, *norms_;
};

}  // namespace jaxopt_suite::qp
