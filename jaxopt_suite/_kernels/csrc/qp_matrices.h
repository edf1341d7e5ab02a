// The equilibrated matrices of a QP: products, and the Newton system of every engine.
// The twin of qp/_forms.py and of the first half of qp/_problem.py.
//
// All of the QP solver computes in double precision, also for float32 data.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels.h"

namespace jaxopt_suite::qp {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kEps = std::numeric_limits<double>::epsilon();

// Hands out zeroed pieces of the scratch memory; without any, it only counts them.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class T = double>
  T* take(int64_t count) {
    const size_t bytes = padded(count) * sizeof(T);
    T* piece = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    if (piece) std::memset(static_cast<void*>(piece), 0, bytes);
    used_ += (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
    return piece;
  }
  size_t used() const { return used_; }

 private:
  char* memory_;
  size_t used_ = 0;
};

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

inline double largest(const double* x, int64_t count) {
  double found = 0;
  for (int64_t i = 0; i < count; ++i) found = std::max(found, std::abs(x[i]));
  return found;
}

inline double clip(double x, double low, double high) { return std::min(std::max(x, low), high); }
inline double inverse_or_one(double x) { return x > 0 ? 1 / x : 1; }
inline void copy(double* to, const double* from, int64_t count) { std::copy_n(from, count, to); }
inline void zero(double* x, int64_t count) { std::fill_n(x, count, 0.0); }

struct Shape {
  int64_t n, equalities, inequalities;
  bool box;
  int64_t stored() const { return equalities + inequalities; }
  int64_t rows() const { return stored() + (box ? n : 0); }
};

// A dense matrix that also lists its entries if few of them are not zero.
class Matrix {
 public:
  Matrix(Arena& arena, const Linalg& linalg, int64_t rows, int64_t columns)
      : linalg_(linalg), rows_(rows), stride_(padded(columns)),
        capacity_(columns >= 64 ? rows * columns / 10 : 0),
        dense_(arena.take(padded(rows) * stride_)), values_(arena.take(capacity_)),
        starts_(arena.take<int64_t>(rows + 1)), columns_(arena.take<int32_t>(capacity_)) {}

  double* row(int64_t i) const { return dense_ + i * stride_; }

  // Scales the rows and the columns. Products need this call after any change.
  void rescale(const double* left, const double* right) {
    listed_ = linalg_.rescale(dense_, stride_, left, right, rows_) < capacity_;
    for (int64_t i = 0, count = 0; listed_ && i < rows_; starts_[++i] = count) {
      for (int64_t j = 0; j < stride_; ++j) {
        if (row(i)[j] != 0) values_[count] = row(i)[j], columns_[count++] = j;
      }
    }
  }

  void multiply(const double* x, double* out) const {
    if (!listed_) return linalg_.multiply(out, dense_, stride_, x, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      double total = 0;
      for (int64_t k = starts_[i]; k < starts_[i + 1]; ++k) total += values_[k] * x[columns_[k]];
      out[i] = total;
    }
  }

  void add_transposed(const double* y, double* out) const {
    if (!listed_) return linalg_.combine(out, dense_, stride_, y, 1, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t k = starts_[i]; k < starts_[i + 1]; ++k) out[columns_[k]] += values_[k] * y[i];
    }
  }

  // Adds |M| |x| to `rows`, and |M|' |y| to `columns`, for the first n columns.
  void add_magnitudes(const double* x, const double* y, double* rows, double* columns,
                      int64_t n) const {
    for (int64_t i = 0; i < rows_; ++i) {
      const double weight = y ? std::abs(y[i]) : 0;
      double total = 0;
      const int64_t first = listed_ ? starts_[i] : 0, last = listed_ ? starts_[i + 1] : n;
      for (int64_t k = first; k < last; ++k) {
        const int64_t j = listed_ ? columns_[k] : k;
        const double entry = std::abs(listed_ ? values_[k] : row(i)[k]);
        total += entry * std::abs(x[j]);
        if (weight != 0) columns[j] += entry * weight;
      }
      rows[i] += total;
    }
  }

  // Adds M' diag(weights) M to the upper triangle of an n by n matrix.
  void add_gram(const double* weights, double* out, int64_t n) const {
    if (!listed_) return linalg_.add_gram(out, n, dense_, weights, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t a = starts_[i]; a < starts_[i + 1] && weights[i] != 0; ++a) {
        const double factor = weights[i] * values_[a];
        double* target = out + columns_[a] * stride_;
        for (int64_t b = a; b < starts_[i + 1]; ++b) target[columns_[b]] += factor * values_[b];
      }
    }
  }

 private:
  const Linalg& linalg_;
  int64_t rows_, stride_, capacity_;
  double *dense_, *values_;
  int64_t* starts_;
  int32_t* columns_;
  bool listed_ = false;
};

// The factor U of a matrix U'U, without its diagonal, whose inverse is kept apart.
struct Cholesky {
  Cholesky(Arena& arena, const Linalg& linalg, int64_t n)
      : linalg(linalg), stride(padded(n)), u(arena.take(stride * stride)), inverse(arena.take(n)) {}

  void solve_lower(double* x, int64_t n) const { linalg.solve_lower(u, stride, inverse, n, x); }
  void solve_upper(double* x, int64_t n) const { linalg.solve_upper(u, stride, inverse, n, x); }

  const Linalg& linalg;
  int64_t stride;
  double *u, *inverse;
};

class Matrices {
 public:
  Matrices(Arena& arena, const Linalg& linalg, Shape shape, const Precision& precision)
      : linalg(linalg), precision(precision), shape(shape), n(shape.n), stored(shape.stored()),
        m(shape.rows()), P(arena, linalg, n, n), C(arena, linalg, stored, n),
        variable_scale(arena.take(n)), row_scale(arena.take(m)), system_(arena, linalg, n),
        of_p_(arena.take(n)), norms_(arena.take(n)) {}

  template <class T>
  void load(const T* p, const T* a, const T* g) {
    for (int64_t i = 0; i < n; ++i) {
      double* row = P.row(i);
      for (int64_t j = 0; j < n; ++j) row[j] = 0.5 * (double(p[i * n + j]) + p[j * n + i]);
      zero(row + n, padded(n) - n);
    }
    for (int64_t i = 0; i < stored; ++i) {
      const T* from = i < shape.equalities ? a + i * n : g + (i - shape.equalities) * n;
      zero(std::copy_n(from, n, C.row(i)), padded(n) - n);
    }
  }

  // Finds the scales by Ruiz's method in the 2-norm. The loop works on their squares.
  void equilibrate() {
    double *d = variable_scale, size = 0;
    const double reach = kReach * kReach;
    std::fill_n(d, n, 1.0);
    for (int pass = 1;; ++pass) {
      zero(norms_, padded(n));
      linalg.multiply_squares(of_p_, P.row(0), padded(n), d, n, nullptr);
      linalg.multiply_squares(row_scale, C.row(0), padded(n), d, stored, norms_);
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
    curved = std::any_of(P.row(0), P.row(n), [](double x) { return x != 0; });
  }

  bool is_convex() {
    const double floor = 100 * precision.eps * largest(P.row(0), n * padded(n)) + 1e-30;
    copy(system_.u, P.row(0), padded(n) * padded(n));
    for (int64_t j = 0; j < n; ++j) system_.u[j * padded(n) + j] += 1e-4 * P.row(j)[j] + floor;
    return linalg.cholesky(system_.u, n, system_.inverse, 0, false);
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
    const int64_t stride = padded(n);
    for (int64_t k = 0; k < stride * stride; ++k) system_.u[k] = curvature * P.row(0)[k];
    C.add_gram(weights, system_.u, n);
    for (int64_t j = 0; j < n; ++j) {
      double& entry = system_.u[j * stride + j];
      entry = entry * (1 + 2 * kEps) + shift + (shape.box ? weights[stored + j] : 0);
    }
    linalg.cholesky(system_.u, n, system_.inverse, kEps, true);
  }

  void solve(double* x) const {
    system_.solve_lower(x, n);
    zero(x + n, padded(n) - n);
    system_.solve_upper(x, n);
  }

  const Linalg& linalg;
  const Precision& precision;
  const Shape shape;
  const int64_t n, stored, m;  // m counts the rows of the box too
  Matrix P, C;
  double *variable_scale, *row_scale, cost = 1;
  double curvature = 1;  // multiplies P
  bool finite = true, curved = false;

 private:
  Cholesky system_;
  double *of_p_, *norms_;
};

}  // namespace jaxopt_suite::qp
