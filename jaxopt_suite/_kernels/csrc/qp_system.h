// The linear system of every method, and its dense form.
#pragma once

#include "qp_matrix.h"

namespace jaxopt_suite::qp {

// The factor U of a matrix U'U, without its diagonal, whose inverse is kept apart.
struct Cholesky {
  Cholesky(Arena& arena, const Linalg& linalg, int64_t n)
      : linalg(linalg), stride(padded(n)), u(arena.take(stride * stride)), inverse(arena.take(n)) {}

  // `least` and `mend` are those of `Linalg::cholesky`.
  bool factor(int64_t n, double least, bool mend) const {
    for (int64_t j = 0; j < n; ++j) inverse[j] = u[j * stride + j];
    return linalg.cholesky(u, n, inverse, least, mend);
  }

  void solve_lower(double* x, int64_t n) const { linalg.solve_lower(u, stride, inverse, n, x); }
  void solve_upper(double* x, int64_t n) const { linalg.solve_upper(u, stride, inverse, n, x); }

  const Linalg& linalg;
  int64_t stride;
  double *u, *inverse;
};

// A system in scale P + diag(diagonal) + C' diag(weights) C.
class System {
 public:
  // Null weights leave C out. Returns whether every pivot is over `least` times its terms.
  // With `mend` the others are raised, and the factor can be used all the same.
  virtual bool factor(double scale, const double* diagonal, const double* weights, double least,
                      bool mend) = 0;

  // Solves in place, for the right-hand side x + C'y, and sets `rows` to C x wherever there is
  // a weight. Both may be null, and they may be the same.
  virtual void solve(double* x, const double* y, double* rows) = 0;

 protected:
  ~System() = default;
};

// Cholesky's method on that matrix: the normal equations.
class DenseSystem final : public System {
 public:
  DenseSystem(Arena& arena, const Linalg& linalg, const Matrix& P, const Matrix& C, int64_t n)
      : P_(P), C_(C), n_(n), root_(arena, linalg, n) {}

  bool factor(double scale, const double* diagonal, const double* weights, double least,
              bool mend) override {
    for (int64_t k = 0; k < root_.stride * root_.stride; ++k) root_.u[k] = scale * P_.row(0)[k];
    if (weights) C_.add_gram(weights, root_.u, n_);
    for (int64_t j = 0; j < n_; ++j) {
      double& entry = root_.u[j * root_.stride + j];
      entry = entry * (1 + 2 * kEps * mend) + diagonal[j];
    }
    return root_.factor(n_, least, mend);
  }

  void solve(double* x, const double* y, double* rows) override {
    if (y) C_.add_transposed(y, x);
    zero(x + n_, root_.stride - n_), root_.solve_lower(x, n_);
    zero(x + n_, root_.stride - n_), root_.solve_upper(x, n_);
    if (rows) C_.multiply(x, rows);
  }

 private:
  const Matrix &P_, &C_;
  const int64_t n_;
  Cholesky root_;
};

}  // namespace jaxopt_suite::qp
