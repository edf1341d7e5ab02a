// The matrices of a QP: products, and the Newton system of every engine.
// The twin of qp/_forms.py.
//
// All of the QP solver computes in double precision, also for float32 data.
#pragma once

#include "qp_cholesky.h"

namespace jaxopt_suite::qp {

// qp/_precision.py explains these. Those of the linear algebra need no float32 form.
struct Precision {
  double rounding, rtol, certificate, slope, derivative, pivot, oversize, penalty, growth;
};
constexpr Precision kSingle = {4 * 0x1p-23, 1e-6, 1e-6, 5e-7, 2e-6, 2e-5, 1e2, 0x1p8, 0x1p4};
constexpr Precision kDouble = {4 * kEps, 1e-10, 1e-13, 1e-11, 1e-12, 1e-11, 1e4, 0x1p13, 0x1p8};
constexpr double kFloor = 1e-14;
constexpr double kPrimalRegularization = 1e-11, kDualRegularization = 1e-7, kScaleLimit = 0x1p26;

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
  Matrices(Arena& arena, const Linalg& linalg, Shape shape, const Precision& precision)
      : linalg(linalg), precision(precision), shape(shape), n(shape.n), stored(shape.stored()),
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
    // The least share of its diagonal that mends P, up to what Gershgorin's theorem allows.
    for (double share = precision.rounding / 2;; share *= 4) {
      bool most = true;
      system_.assemble(1, nullptr);
      for (int64_t j = 0; j < n; ++j) {
        if (!(P.row(j)[j] > 0) && norms_[j] > 0) return false;
        const double limit = norms_[j] > 0 ? 2 * precision.rounding * norms_[j] / of_p_[j] : 0;
        most &= share * P.row(j)[j] >= limit;
        system_.diagonal(j) += norms_[j] > 0 ? std::min(share * P.row(j)[j], limit) : 1;
      }
      lost_ = 4 * share;
      if (system_.factor(0, false)) return true;
      if (most) return false;
    }
  }

  bool is_definite() {
    system_.assemble(1, nullptr);
    return system_.factor(precision.pivot, false) && is_regular([&](double* x) { solve(x); });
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
    return std::sqrt(size[0] / size[1]) > precision.pivot / 4;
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

  void hessian(const double* x, double* out) const {
    P.multiply(x, out);
    for (int64_t j = 0; j < n; ++j) out[j] *= curvature;
  }

  void rows(const double* x, double* out) const {
    C.multiply(x, out);
    if (shape.box) copy(out + stored, x, n);
  }

  // out += C'y. A NaN would stay in the padding for the next problem, so that is cleared.
  void add_columns(const double* y, double* out) const {
    C.add_transposed(y, out);
    for (int64_t j = 0; shape.box && j < n; ++j) out[j] += y[stored + j];
    zero(out + n, padded(n) - n);
  }

  // Factors P + shift I + C' diag(weights) C. Callers refine, so lost pivots are mended, and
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
  const Precision& precision;
  const Shape shape;
  const int64_t n, stored, m;  // m counts the rows of the box too
  Matrix P, C;
  double curvature = 1;  // multiplies P
  bool definite = false;
  bool triangular = false;  // whether P was given with entries on one side of its diagonal only

 private:
  double lost_ = precision.rounding;  // the share of its diagonal that makes P safely semidefinite
  System system_;
  double *of_p_, *norms_;
};

}  // namespace jaxopt_suite::qp
