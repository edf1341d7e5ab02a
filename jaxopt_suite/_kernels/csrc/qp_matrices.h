// The equilibrated matrices of a QP: products, and the Newton system of every engine.
// The twin of qp/_forms.py and of the first half of qp/_problem.py.
//
// All of the QP solver computes in double precision, also for float32 data.
#pragma once

#include "qp_cholesky.h"

namespace jaxopt_suite::qp {

// qp/_precision.py explains these. Those of the linear algebra need no float32 form.
struct Precision {
  double eps, rtol, noise, floor, pivot, radius, penalty, growth;
};
constexpr Precision kSingle = {0x1p-23, 1e-5, 1e-6, 1e-13, 2e-5, 1e5, 0x1p8, 0x1p4};
constexpr Precision kDouble = {kEps, 1e-8, 1e-13, 1e-14, 1e-11, 1e8, 0x1p13, 0x1p8};
constexpr double kShift = 1e-11, kGive = 1e-7, kReach = 0x1p26;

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
        variable_scale(arena.take(n)), row_scale(arena.take(m)), system_(arena, linalg, P, C, n),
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
  }

  // Finds the scales by Ruiz's method in the 2-norm. The loop works on their squares.
  void equilibrate() {
    double *d = variable_scale, size = 0;
    const double reach = kReach * kReach;
    std::fill_n(d, n, 1.0);
    for (int pass = 1;; ++pass) {
      zero(norms_, padded(n));
      P.multiply_squares(d, of_p_, nullptr);
      C.multiply_squares(d, row_scale, norms_);
      double total = 0, mean = 0;
      for (int64_t j = 0; j < n; ++j) total += of_p_[j] *= d[j];
      for (int64_t i = 0; i < stored; ++i) total += row_scale[i];
      finite = std::isfinite(total);
      size = largest(of_p_, n);
      double weight = 1;
      for (int64_t j = 0; j < n; ++j) weight = std::max(weight, norms_[j] *= d[j]);
      for (int64_t j = 0; j < n; ++j) {
        norms_[j] += of_p_[j] * (inverse_or_one(size) * weight);
        mean += norms_[j] / n;
      }
      const bool uneven = std::any_of(norms_, norms_ + n, [=](double norm) {
        return norm > 4 * mean || (norm > 0 && norm < mean / 4);
      });
      if (!finite || !uneven || pass == 10) break;
      for (int64_t j = 0; j < n; ++j) {
        if (norms_[j] > 0) d[j] = clip(d[j] * std::sqrt(mean / norms_[j]), 1 / reach, reach);
      }
    }
    cost = power_of_two(std::sqrt(inverse_or_one(size)));
    for (int64_t j = 0; j < n; ++j) d[j] = power_of_two(std::sqrt(d[j]));
    for (int64_t i = 0; i < stored; ++i) {
      row_scale[i] = power_of_two(std::sqrt(inverse_or_one(row_scale[i])));
    }
  }

  void apply_scales() {
    for (int64_t j = 0; j < n; ++j) {
      of_p_[j] = cost * variable_scale[j];
      if (shape.box) row_scale[stored + j] = 1 / variable_scale[j];
    }
    P.rescale(of_p_, variable_scale);
    C.rescale(row_scale, variable_scale);
    curved = !P.is_zero();
  }

  bool is_convex() {
    const double floor = 100 * precision.eps * P.largest_entry() + 1e-30;
    system_.assemble(1, nullptr);
    for (int64_t j = 0; j < n; ++j) system_.diagonal(j) += 1e-4 * P.row(j)[j] + floor;
    return system_.factor(0, false);
  }

  bool is_definite() {
    system_.assemble(1, nullptr);
    return system_.factor(precision.pivot, false);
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

  // Factors P + shift I + C' diag(weights) C. Callers refine, so lost pivots are mended.
  void factor(double shift, const double* weights) {
    system_.assemble(curvature, weights);
    for (int64_t j = 0; j < n; ++j) {
      double& entry = system_.diagonal(j);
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
  double *variable_scale, *row_scale, cost = 1;
  double curvature = 1;  // multiplies P
  bool finite = true, curved = false;

 private:
  System system_;
  double *of_p_, *norms_;
};

}  // namespace jaxopt_suite::qp
