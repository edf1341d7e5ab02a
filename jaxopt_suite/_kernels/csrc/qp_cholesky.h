// Cholesky factors: dense, or sparse as far as that pays.
#pragma once

#include "qp_storage.h"

namespace jaxopt_suite::qp {

// The factor U of a matrix U'U, without its diagonal, whose inverse is kept apart.
struct Cholesky {
  Cholesky(Arena& arena, const Linalg& linalg, int64_t n, bool zeroed = true)
      : linalg(linalg), stride(padded(n)),
        u(zeroed ? arena.take(stride * stride) : arena.take_dirty(stride * stride)),
        inverse(arena.take(n)) {}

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

// A system in scale P + C' diag(weights) C and a diagonal.
//
// If both matrices are sparse, the unknowns are put in an order of minimum degree. The
// head of that order is eliminated entry by entry, until the fill is such that the dense
// routine is faster on the tail. Otherwise all is tail, in the given order.
class System {
 public:
  System(Arena& arena, const Linalg& linalg, const Matrix& P, const Matrix& C, int64_t n)
      : P_(P), C_(C), n_(n), words_(n >= kLeastSparse ? (n + 63) / 64 : 0),
        capacity_(words_ ? n * n / 32 : 0), dense_(arena, linalg, n, false),
        graph_(arena.take<uint64_t>((n + 1) * words_)), degrees_(arena.take<int32_t>(n)),
        places_(arena.take<int32_t>(n)), indices_(arena.take_dirty<int32_t>(capacity_)),
        starts_(arena.take<int64_t>(n + 1)), values_(arena.take_dirty(capacity_)),
        pivots_(arena.take(n)), work_(arena.take(n)), tail_(arena.take(n)) {}

  // To call when the matrices' patterns have changed.
  void forget() { head_ = -1; }

  // Null weights leave C out.
  void assemble(double scale, const double* weights) {
    if (head_ < 0) order();
    if (head_ == 0) {
      const int64_t size = padded(n_) * padded(n_);
      for (int64_t k = 0; k < size; ++k) dense_.u[k] = scale * P_.row(0)[k];
      if (weights) C_.add_gram(weights, dense_.u, n_);
      return;
    }
    for (int64_t a = 0; a < head_; ++a) {
      row(a)[a] = 0;
      for (int64_t k = starts_[a]; k < starts_[a + 1]; ++k) row(a)[indices_[k]] = 0;
    }
    zero(row(head_) + head_, tail_stride() * tail_stride());
    for (int64_t i = 0; i < n_; ++i) {
      for (const auto& [j, value] : P_.entries(i)) {
        if (j >= i) at(i, j) = scale * value;
      }
    }
    for (int64_t i = 0; weights && i < C_.rows(); ++i) {
      const auto entries = C_.entries(i);
      for (const Entry* a = entries.first; a != entries.last && weights[i] != 0; ++a) {
        const double factor = weights[i] * a->value;
        for (const Entry* b = a; b != entries.last; ++b) at(a->column, b->column) += factor * b->value;
      }
    }
  }

  double& diagonal(int64_t j) { return head_ ? at(j, j) : dense_.u[j * dense_.stride + j]; }

  bool factor(double least, bool mend) {
    if (head_ == 0) return dense_.factor(n_, least, mend);
    for (int64_t a = 0; a < n_; ++a) (a < head_ ? pivots_[a] : dense_.inverse[a - head_]) = row(a)[a];
    for (int64_t a = 0; a < head_; ++a) {
      double pivot = row(a)[a];
      if (!(pivot > least * pivots_[a] && pivot > 0)) {
        if (!mend) return false;
        pivot = std::max(1e4 * least * pivots_[a], -100 * pivot);
      }
      pivots_[a] = 1 / std::sqrt(pivot);
      const int64_t first = starts_[a], last = starts_[a + 1];
      for (int64_t k = first; k < last; ++k) values_[k] = row(a)[indices_[k]] * pivots_[a];
      for (int64_t k = first; k < last; ++k) {
        double* target = row(indices_[k]);
        const double factor = values_[k];
        for (int64_t l = k; l < last; ++l) target[indices_[l]] -= factor * values_[l];
      }
    }
    return dense_.linalg.cholesky(row(head_) + head_, n_ - head_, dense_.inverse, least, mend);
  }

  void solve(double* x) const {
    if (head_ == 0) return solve_dense(dense_.u, n_, x);
    for (int64_t j = 0; j < n_; ++j) work_[places_[j]] = x[j];
    for (int64_t a = 0; a < head_; ++a) {
      const double value = work_[a] *= pivots_[a];
      for (int64_t k = starts_[a]; k < starts_[a + 1]; ++k) work_[indices_[k]] -= values_[k] * value;
    }
    copy(tail_, work_ + head_, n_ - head_);
    solve_dense(row(head_) + head_, n_ - head_, tail_);
    copy(work_ + head_, tail_, n_ - head_);
    for (int64_t a = head_ - 1; a >= 0; --a) {
      double value = work_[a];
      for (int64_t k = starts_[a]; k < starts_[a + 1]; ++k) value -= values_[k] * work_[indices_[k]];
      work_[a] = value * pivots_[a];
    }
    for (int64_t j = 0; j < n_; ++j) x[j] = work_[places_[j]];
  }

 private:
  // A pivot belongs to the head if it touches at most one in this many of the unknowns left.
  static constexpr int kDenseRatio = 5;

  int64_t tail_stride() const { return padded(n_ - head_); }

  // Row a of the reordered matrix, valid from its diagonal on. The tail's rows are packed.
  double* row(int64_t a) const {
    if (a < head_) return dense_.u + a * dense_.stride;
    return dense_.u + head_ * dense_.stride + (a - head_) * tail_stride() - head_;
  }

  double& at(int64_t i, int64_t j) const {
    return row(std::min(places_[i], places_[j]))[std::max(places_[i], places_[j])];
  }

  void solve_dense(const double* u, int64_t n, double* x) const {
    dense_.linalg.solve_lower(u, padded(n), dense_.inverse, n, x);
    zero(x + n, padded(n) - n);
    dense_.linalg.solve_upper(u, padded(n), dense_.inverse, n, x);
  }

  // An unknown's neighbours and itself, as bits.
  uint64_t* links(int64_t j) const { return graph_ + j * words_; }
  static void set(uint64_t* bits, int64_t j) { bits[j / 64] |= uint64_t{1} << j % 64; }
  static void clear(uint64_t* bits, int64_t j) { bits[j / 64] &= ~(uint64_t{1} << j % 64); }

  void join(int64_t j, const uint64_t* others) {
    for (int64_t w = 0; w < words_; ++w) {
      if (const uint64_t added = others[w] & ~links(j)[w]) {
        degrees_[j] += __builtin_popcountll(added), links(j)[w] |= added;
      }
    }
  }

  void build_graph() {
    uint64_t* bits = links(n_);
    std::fill_n(graph_, n_ * words_, 0), std::fill_n(degrees_, n_, -1);
    for (int64_t i = 0; i < n_ + C_.rows(); ++i) {
      const auto entries = i < n_ ? P_.entries(i) : C_.entries(i - n_);
      std::fill_n(bits, words_, 0);
      for (const Entry& entry : entries) set(bits, entry.column);
      if (i < n_) set(bits, i), join(i, bits);
      else for (const Entry& entry : entries) join(entry.column, bits);
    }
  }

  void order() {
    head_ = 0;
    if (!words_ || !P_.listed() || !C_.listed()) return;
    build_graph();
    constexpr int32_t gone = std::numeric_limits<int32_t>::max();
    for (int64_t count = 0; head_ < n_ - kPad; starts_[++head_] = count) {
      const int64_t j = std::min_element(degrees_, degrees_ + n_) - degrees_;
      if (degrees_[j] * kDenseRatio > n_ - head_ || count + degrees_[j] > capacity_) break;
      places_[j] = head_, degrees_[j] = gone;
      clear(links(j), j);
      for (int64_t w = 0; w < words_; ++w) {
        for (uint64_t bits = links(j)[w]; bits; bits &= bits - 1) {
          const int64_t other = indices_[count++] = 64 * w + __builtin_ctzll(bits);
          clear(links(other), j), --degrees_[other];
          join(other, links(j));
        }
      }
    }
    if (head_ < kPad) head_ = 0;  // or the tail's padding might not fit the memory
    if (head_ == 0) return;
    for (int64_t j = 0, place = head_; j < n_; ++j) {
      if (degrees_[j] != gone) places_[j] = place++;
    }
    for (int64_t k = 0; k < starts_[head_]; ++k) indices_[k] = places_[indices_[k]];
    for (int64_t a = 0; a < head_; ++a) std::sort(indices_ + starts_[a], indices_ + starts_[a + 1]);
  }

  const Matrix &P_, &C_;
  const int64_t n_, words_, capacity_;
  int64_t head_ = -1;
  Cholesky dense_;
  uint64_t* graph_;
  int32_t *degrees_, *places_, *indices_;
  int64_t* starts_;
  double *values_, *pivots_, *work_, *tail_;
};

}  // namespace jaxopt_suite::qp
