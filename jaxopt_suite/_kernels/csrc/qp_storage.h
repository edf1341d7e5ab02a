// The QP solver's scratch memory, and its vectors and matrices.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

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
    T* piece = take_dirty<T>(count);
    if (piece) std::memset(static_cast<void*>(piece), 0, padded(count) * sizeof(T));
    return piece;
  }

  // Not zeroed, so that the pages that are never used cost nothing.
  template <class T = double>
  T* take_dirty(int64_t count) {
    const size_t bytes = padded(count) * sizeof(T);
    T* piece = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
    return piece;
  }
  size_t used() const { return used_; }

 private:
  char* memory_;
  size_t used_ = 0;
};

inline double largest(const double* x, int64_t count) {
  double found = 0;
  for (int64_t i = 0; i < count; ++i) found = std::max(found, std::abs(x[i]));
  return found;
}

inline double clip(double x, double low, double high) { return std::min(std::max(x, low), high); }
inline double inverse_or_one(double x) { return x > 0 ? 1 / x : 1; }
inline void copy(double* to, const double* from, int64_t count) { std::copy_n(from, count, to); }
inline void zero(double* x, int64_t count) { std::fill_n(x, count, 0.0); }

constexpr int64_t kLeastSparse = 64;  // columns

struct Entry {
  int64_t column;
  double value;
};

struct Entries {
  Entry* begin() const { return first; }
  Entry* end() const { return last; }
  Entry *first, *last;
};

// A dense matrix that also lists its entries if few of them are not zero.
class Matrix {
 public:
  Matrix(Arena& arena, const Linalg& linalg, int64_t rows, int64_t columns)
      : linalg_(linalg), rows_(rows), stride_(padded(columns)),
        capacity_(columns >= kLeastSparse ? rows * columns / 10 : 0),
        dense_(arena.take(padded(rows) * stride_)), entries_(arena.take_dirty<Entry>(capacity_)),
        starts_(arena.take<int64_t>(rows + 1)) {}

  int64_t rows() const { return rows_; }
  double* row(int64_t i) const { return dense_ + i * stride_; }
  bool listed() const { return listed_; }
  Entries entries(int64_t i) const { return {entries_ + starts_[i], entries_ + starts_[i + 1]}; }

  // To call after writing the rows.
  void list() {
    listed_ = false;
    for (int64_t i = 0, count = 0; i < rows_; starts_[++i] = count) {
      const double* values = row(i);
      for (int64_t j = 0; j < stride_; ++j) {
        if (values[j] == 0) continue;
        if (count == capacity_) return;
        entries_[count++] = {j, values[j]};
      }
    }
    listed_ = true;
  }

  // Calls visit(row, column, value) for each entry that is not 0.
  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t i = 0; i < rows_; ++i) {
      if (listed_) for (const auto& [j, value] : entries(i)) visit(i, j, value);
      else for (int64_t j = 0; j < stride_; ++j) if (row(i)[j] != 0) visit(i, j, row(i)[j]);
    }
  }

  // Scales the rows and the columns.
  void rescale(const double* left, const double* right) {
    if (!listed_) return linalg_.rescale(dense_, stride_, left, right, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (auto& [j, value] : entries(i)) row(i)[j] = value = value * left[i] * right[j];
    }
  }

  bool is_zero() const { return listed_ && starts_[rows_] == 0; }

  void multiply(const double* x, double* out) const {
    if (!listed_) return linalg_.multiply(out, dense_, stride_, x, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      double total = 0;
      for (const auto& [j, value] : entries(i)) total += value * x[j];
      out[i] = total;
    }
  }

  // As `Linalg::multiply_squares`.
  void multiply_squares(const double* x, double* out, double* columns) const {
    if (!listed_) return linalg_.multiply_squares(out, dense_, stride_, x, rows_, columns);
    for (int64_t i = 0; i < rows_; ++i) {
      out[i] = 0;
      for (const auto& [j, value] : entries(i)) out[i] += value * value * x[j];
      if (!columns || !(out[i] > 0)) continue;
      for (const auto& [j, value] : entries(i)) columns[j] += value * value / out[i];
    }
  }

  void add_transposed(const double* y, double* out) const {
    if (!listed_) return linalg_.combine(out, dense_, stride_, y, 1, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (const auto& [j, value] : entries(i)) out[j] += value * y[i];
    }
  }

  // Adds |M| |x| to `rows` and, unless y is null, |M|' |y| to `columns`.
  void add_magnitudes(const double* x, const double* y, double* rows, double* columns) const {
    if (!listed_) return linalg_.add_magnitudes(rows, dense_, stride_, x, rows_, y, columns);
    for (int64_t i = 0; i < rows_; ++i) {
      for (const auto& [j, value] : entries(i)) {
        rows[i] += std::abs(value * x[j]);
        if (y) columns[j] += std::abs(value * y[i]);
      }
    }
  }

  // Adds M' diag(weights) M to the upper triangle of an n by n matrix.
  void add_gram(const double* weights, double* out, int64_t n) const {
    if (!listed_) return linalg_.add_gram(out, n, dense_, weights, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      const auto [first, last] = entries(i);
      for (const Entry* a = first; a != last && weights[i] != 0; ++a) {
        const double factor = weights[i] * a->value;
        double* target = out + a->column * stride_;
        for (const Entry* b = a; b != last; ++b) target[b->column] += factor * b->value;
      }
    }
  }

 private:
  const Linalg& linalg_;
  int64_t rows_, stride_, capacity_;
  double* dense_;
  Entry* entries_;
  int64_t* starts_;
  bool listed_ = false;
};

}  // namespace jaxopt_suite::qp
