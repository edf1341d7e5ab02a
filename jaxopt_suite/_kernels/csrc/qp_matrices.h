// The matrices of a QP: products, and the Newton system of every method.
// The counterpart of qp/_forms.py.
//
// All of the QP solver computes in double precision, also for float32 data.
#pragma once

#include "qp_iterative_system.h"
#include "qp_sparse_system.h"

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
  X(safe_pivot) X(floor) X(floor_size) X(negligible_terms) X(cleaning_passes) X(doubtful_gap)    \
  X(steps_to_confirm) X(iterative_equality_rho) X(stencil_condition) X(gap)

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

inline int exponent(double x) {
  uint64_t bits;
  std::memcpy(&bits, &x, sizeof x);
  return int(bits >> 52 & 0x7ff) - 1023;
}

struct Shape {
  int64_t n, equalities, inequalities;
  bool box, sparse;
  int64_t stored() const { return equalities + inequalities; }
  int64_t rows() const { return stored() + (box ? n : 0); }
};

class Matrices {
 public:
  Matrices(Arena& arena, const Linalg& linalg, Shape shape, const Constants& constants,
           const Helpers& helpers)
      : linalg(linalg),
        constants(constants),
        shape(shape),
        n(shape.n),
        stored(shape.stored()),
        m(shape.rows()),
        P(arena, linalg, n, n, shape.sparse),
        C(arena, linalg, stored, n, shape.sparse),
        dense_(arena, linalg, P, C, shape.sparse ? 0 : n),
        sparse_(linalg, P, &C, helpers),
        sparse_p_(linalg, P, nullptr, helpers),
        iterative_(P, C),
        of_p_(arena.take(n)),
        norms_(arena.take(n)),
        diagonal_(arena.take(n)),
        row_factors_(arena.take(n)) {}

  template <class T>
  void load(Given<T> p, Given<T> a, Given<T> g) {
    shape.sparse ? load_sparse(p, a, g) : load_dense(p.values, a.values, g.values);
    sparse_.forget(), sparse_p_.forget(), std::fill_n(row_factors_, n, 1);
    system_ = is_sparse(P) && C.listed() ? static_cast<System*>(&sparse_) : &dense_;
  }

  // Multiplies the rows of P by powers of two, in place of those of the last call.
  void weigh_rows_of_p(const double* factors) {
    if (std::equal(factors, factors + n, row_factors_)) return;
    for (int64_t j = 0; j < n; ++j) of_p_[j] = factors[j] / row_factors_[j], norms_[j] = 1;
    P.rescale(of_p_, norms_), copy(row_factors_, factors, n);
  }

  // Scales the rows and columns of P, and those of C. The box stays the identity.
  void rescale(const double* left, const double* variables, const double* rows) {
    P.rescale(left, variables), C.rescale(rows, variables);
  }

  // Whether rounding its entries could explain all of P's negative curvature.
  bool is_convex() {
    lost_ = 2 * constants.rounding;
    if (coupling() <= 1 + constants.rounding / 2) return true;
    // The least fraction of its diagonal that makes P definite, up to Gershgorin's bound.
    for (double fraction = constants.rounding / 2;; fraction *= 4) {
      bool most = true;
      for (int64_t j = 0; j < n; ++j) {
        if (!(P.diagonal(j) > 0) && norms_[j] > 0) return false;
        const double limit = norms_[j] > 0 ? 2 * constants.rounding * norms_[j] / of_p_[j] : 0;
        most &= fraction * P.diagonal(j) >= limit;
        diagonal_[j] = norms_[j] > 0 ? std::min(fraction * P.diagonal(j), limit) : 1;
      }
      lost_ = 4 * fraction;
      if (system_of_p().factor(1, diagonal_, nullptr, 0, false)) return true;
      if (most) return false;
    }
  }

  bool is_definite() {
    for (int64_t j = 0; j < n; ++j) if (!(P.diagonal(j) > 0)) return false;
    if (coupling() < 1 - constants.pivot) return true;
    System& system = system_of_p();
    zero(diagonal_, n);
    return &system != &iterative_ && system.factor(1, diagonal_, nullptr, constants.pivot, false) &&
           is_regular([&](double* x) { system.solve(x, nullptr, nullptr); });
  }

  // Pivots can hide a singular P, which two steps of inverse iteration reveal.
  template <class Solve>
  bool is_regular(Solve solve_with_p) {
    double size[2] = {};
    for (int64_t j = 0; j < n; ++j) of_p_[j] = irregular(j) * std::sqrt(P.diagonal(j));
    for (double& squares : size) {
      solve_with_p(of_p_);
      for (int64_t j = 0; j < n; ++j) {
        squares += of_p_[j] * of_p_[j] * P.diagonal(j), of_p_[j] *= P.diagonal(j);
      }
    }
    const double eigenvalue = std::sqrt(size[0] / size[1]), least = constants.pivot / 4;
    if (!(eigenvalue > least / 10 && eigenvalue <= least)) return eigenvalue > least;
    // Roundings average out along a vector that is spread over many entries, as a stencil's is.
    for (int64_t j = 0; j < n; ++j) of_p_[j] /= P.diagonal(j);
    const Curvature along = curvature_along(of_p_);
    return along.sum > least * std::max(along.norm, size[1] / 10);
  }

  // The terms of x'P x: their number, their sum, that of their sizes, and their 2-norm, with
  // which independent roundings grow.
  struct Curvature {
    double count = 0, sum = 0, sizes = 0, norm = 0;
    double variables = 0, touched = 0;  // the terms that are not 0: on the diagonal, and all
    bool stiffening = false;            // whether one beside the diagonal is positive
  };
  Curvature curvature_along(const double* x) const {
    Curvature c;
    P.for_each([&](int64_t i, int64_t j, double value) {
      const double term = x[i] * value * x[j];
      ++c.count, c.sum += term, c.sizes += std::abs(term), c.norm += term * term;
      c.variables += term != 0 && i == j, c.touched += term != 0, c.stiffening |= term > 0 && i != j;
    });
    c.norm = std::sqrt(c.norm);
    return c;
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
  // so is the curvature that rounding the data may have cost a singular P. Returns
  // whether no pivot was lost.
  bool factor(double shift, const double* weights) {
    const double lost = definite ? 0 : lost_ * curvature;
    for (int64_t j = 0; j < n; ++j) {
      diagonal_[j] = lost * P.diagonal(j) + shift + (shape.box ? weights[stored + j] : 0);
    }
    return system_->factor(curvature, diagonal_, weights, kEps, true);
  }

  // As `System::solve`, with the rows of the box too.
  void solve(double* x, const double* y = nullptr, double* rows = nullptr) const {
    for (int64_t j = 0; y && shape.box && j < n; ++j) x[j] += y[stored + j];
    system_->solve(x, y, rows);
    if (rows && shape.box) copy(rows + stored, x, n);
  }

  // Where the factor would be costly, conjugate gradients take its place for a while. With
  // `only_if_needed`, that is where it would not fit the memory.
  bool start_iterating(bool only_if_needed = false) {
    if (!shape.sparse) return false;
    const double steps = iterative_.steps_left = steps_for(sparse_.analysis());
    const bool costly = only_if_needed ? steps == kInf : steps > kLeastSteps;
    system_ = costly ? static_cast<System*>(&iterative_) : &sparse_;
    return costly;
  }
  bool iterates() const { return system_ == &iterative_; }
  bool can_factor() const { return iterative_.steps_left < kInf; }
  bool iterated_enough() const { return iterates() && iterative_.steps_left <= 0; }

  // Returns whether there is a factor to go on with.
  bool stop_iterating() {
    if (!iterates() || !can_factor()) return false;
    system_ = &sparse_;
    return true;
  }

  // Whether `solve` finds the rows' values from the KKT system, and not as a product.
  bool augmented() const { return system_ == &sparse_; }

  // About what the sparse matrices and their factor occupy.
  size_t sparse_bytes() {
    const Analysis& a = sparse_.analysis();
    return 8 * a.entries + 40 * (a.P.columns.size() + a.C.columns.size() + a.order.size());
  }

  const Linalg& linalg;
  const Constants constants;
  const Shape shape;
  const int64_t n, stored, m;  // m counts the rows of the box too
  Matrix P, C;
  double curvature = 1;  // multiplies P
  bool definite = false;
  bool triangular = false;  // whether P was given with entries on one side of its diagonal only

 private:
  bool is_sparse(const Matrix& matrix) const {
    return shape.sparse || (n >= kLeastSparse && matrix.listed());
  }

  System& system_of_p() {
    if (!is_sparse(P)) return dense_;
    return shape.sparse && steps_for(sparse_p_.analysis()) > kLeastSteps
               ? static_cast<System&>(iterative_)
               : sparse_p_;
  }

  // How many steps of conjugate gradients cost as much as five factorizations.
  static double steps_for(const Analysis& a) {
    const double entries =
        a.P.columns.size() + 2 * a.C.columns.size() + 3 * a.P.starts.size() + a.C.starts.size();
    return a.fits() ? 5 * a.products / (25 * entries) : kInf;
  }
  static constexpr double kLeastSteps = 3000;  // that are worth a try

  // The largest radius of Gershgorin's discs, once P has a unit diagonal. It leaves those
  // scales in of_p_, and |P| times them in norms_.
  double coupling() {
    for (int64_t j = 0; j < n; ++j) of_p_[j] = inverse_or_one(std::sqrt(P.diagonal(j)));
    zero(norms_, n);
    P.add_magnitudes(of_p_, nullptr, norms_, nullptr);
    double radius = 0;
    for (int64_t j = 0; j < n; ++j) {
      if (norms_[j] > 0) radius = std::max(radius, P.diagonal(j) > 0 ? norms_[j] * of_p_[j] - 1 : kInf);
    }
    return radius;
  }

  template <class T>
  void load_dense(const T* p, const T* a, const T* g) {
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
    P.list(), C.list();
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

  template <class T>
  void load_sparse(Given<T> p, Given<T> a, Given<T> g) {
    bool upper = false, lower = false;
    P.gather([&](auto visit) {
      p.for_each(n, n, [&](int64_t i, int64_t j, double value) {
        if (i == j) return visit(i, j, value);
        visit(i, j, value / 2), visit(j, i, value / 2), (i < j ? upper : lower) |= value != 0;
      });
    });
    C.gather([&](auto visit) {
      a.for_each(shape.equalities, n, visit);
      g.for_each(shape.inequalities, n,
                 [&](int64_t i, int64_t j, double value) { visit(shape.equalities + i, j, value); });
    });
    triangular = upper != lower;
  }

  double lost_ = constants.rounding;  // the fraction of its diagonal that makes P semidefinite
  DenseSystem dense_;
  SparseSystem sparse_, sparse_p_;
  IterativeSystem iterative_;
  System* system_ = nullptr;
  double *of_p_, *norms_, *diagonal_, *row_factors_;
};

}  // namespace jaxopt_suite::qp
