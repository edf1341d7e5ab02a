// A matrix of the QP solver: dense, sparse, or both.
#pragma once

#include "qp_analysis.h"
#include "qp_storage.h"

namespace jaxopt_suite::qp {

constexpr int64_t kLeastSparse = 64;  // columns, for a dense matrix to be listed

// A matrix as it is passed: row-major, or `count` entries with their rows and columns.
template <class T>
struct Given {
  // Calls visit(row, column, value). It skips a dense matrix's zeros, and entries outside.
  template <class Visit>
  void for_each(int64_t rows, int64_t columns, Visit visit) const {
    for (int64_t k = 0; k < count; ++k) {
      if (row[k] >= 0 && row[k] < rows && column[k] >= 0 && column[k] < columns)
        visit(row[k], column[k], values[k]);
    }
    for (int64_t i = 0; count < 0 && i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        if (values[i * columns + j] != 0) visit(i, j, values[i * columns + j]);
    }
  }

  const T* values;
  const int32_t *row, *column;
  int64_t count;  // -1 if it is dense
};

// A sparse one lists its entries by rows. So does a dense one, if few of them are not zero.
class Matrix {
 public:
  Matrix(Arena& arena, const Linalg& linalg, int64_t rows, int64_t columns, bool sparse)
      : linalg_(linalg), rows_(rows), columns_(columns), stride_(padded(columns)), sparse_(sparse),
        dense_(arena.take(sparse ? 0 : padded(rows) * stride_)) {}

  int64_t rows() const { return rows_; }
  double* row(int64_t i) const { return dense_ + i * stride_; }  // unless it is sparse
  bool listed() const { return listed_; }
  const Pattern& pattern() const { return pattern_; }
  const double* values() const { return values_.data(); }
  int64_t version() const { return version_; }  // grows with each change of the entries

  double diagonal(int64_t j) const {
    return !sparse_ ? row(j)[j] : diagonal_[j] < 0 ? 0 : values_[diagonal_[j]];
  }

  // To call after writing a dense one's rows.
  void list() {
    const size_t most = columns_ >= kLeastSparse ? rows_ * columns_ / 10 : 0;
    listed_ = false, ++version_;
    pattern_.starts.resize(rows_ + 1), pattern_.columns.clear(), values_.clear();
    for (int64_t i = 0; i < rows_; pattern_.starts[++i] = values_.size()) {
      const double* given = row(i);
      for (int64_t j = 0; j < columns_; ++j) {
        if (given[j] == 0) continue;
        if (values_.size() == most) return;
        pattern_.columns.push_back(j), values_.push_back(given[j]);
      }
    }
    listed_ = true;
  }

  // Fills a sparse one with the entries that each(visit) visits. Repeated ones add up.
  template <class Each>
  void gather(Each each) {
    auto& [starts, columns] = pattern_;
    starts.assign(rows_ + 2, 0);
    each([this](int64_t i, int64_t, double) { ++pattern_.starts[i + 2]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    columns.resize(starts.back()), values_.resize(starts.back());
    each([this](int64_t i, int64_t j, double value) {
      const int32_t at = pattern_.starts[i + 1]++;
      pattern_.columns[at] = j, values_[at] = value;
    });
    std::vector<int32_t> last(columns_, -1);
    diagonal_.assign(rows_ == columns_ ? rows_ : 0, -1);
    int32_t count = 0;
    for (int32_t i = 0, k = 0; i < rows_; starts[++i] = count) {
      for (; k < starts[i + 1]; ++k) {
        int32_t& at = last[columns[k]];
        if (at >= starts[i]) values_[at] += values_[k];
        else columns[count] = columns[k], values_[at = count++] = values_[k];
      }
      if (rows_ == columns_ && last[i] >= starts[i]) diagonal_[i] = last[i];
    }
    starts.pop_back(), columns.resize(count), values_.resize(count);
    listed_ = true, ++version_;
  }

  // Calls visit(row, column, value) for each entry that is not 0.
  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t i = 0; i < rows_; ++i) {
      if (listed_) in_row(i, [&](int64_t j, double value) { if (value != 0) visit(i, j, value); });
      else for (int64_t j = 0; j < stride_; ++j) if (row(i)[j] != 0) visit(i, j, row(i)[j]);
    }
  }

  bool has_row_of_one_entry() const {
    for (int64_t i = 0; i < rows_; ++i) {
      int count = 0;
      if (listed_) in_row(i, [&](int64_t, double value) { count += value != 0; });
      else for (int64_t j = 0; j < columns_ && count < 2; ++j) count += row(i)[j] != 0;
      if (count == 1) return true;
    }
    return false;
  }

  // Keeps the pattern.
  void clear_row(int64_t i) {
    ++version_;
    if (!sparse_) zero(row(i), columns_);
    if (listed_) zero(values_.data() + pattern_.starts[i], pattern_.starts[i + 1] - pattern_.starts[i]);
  }

  // Scales the rows and the columns.
  void rescale(const double* left, const double* right) {
    ++version_;
    if (!listed_) return linalg_.rescale(dense_, stride_, left, right, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (int32_t k = pattern_.starts[i]; k < pattern_.starts[i + 1]; ++k) {
        values_[k] = values_[k] * left[i] * right[pattern_.columns[k]];
        if (!sparse_) row(i)[pattern_.columns[k]] = values_[k];
      }
    }
  }

  void multiply(const double* x, double* out) const {
    if (!listed_) return linalg_.multiply(out, dense_, stride_, x, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      double total = 0;
      in_row(i, [&](int64_t j, double value) { total += value * x[j]; });
      out[i] = total;
    }
  }

  // As `Linalg::multiply_squares`.
  void multiply_squares(const double* x, double* out, double* columns) const {
    if (!listed_) return linalg_.multiply_squares(out, dense_, stride_, x, rows_, columns);
    for (int64_t i = 0; i < rows_; ++i) {
      double total = 0;
      in_row(i, [&](int64_t j, double value) { total += value * value * x[j]; });
      out[i] = total;
      if (!columns || !(total > 0)) continue;
      in_row(i, [&, weight = 1 / total](int64_t j, double value) { columns[j] += value * value * weight; });
    }
  }

  void add_transposed(const double* y, double* out) const {
    if (!listed_) return linalg_.combine(out, dense_, stride_, y, 1, rows_);
    for (int64_t i = 0; i < rows_; ++i) {
      in_row(i, [out, factor = y[i]](int64_t j, double value) { out[j] += value * factor; });
    }
  }

  // Adds |M| |x| to `rows` and, unless y is null, |M|' |y| to `columns`.
  void add_magnitudes(const double* x, const double* y, double* rows, double* columns) const {
    if (!listed_) return linalg_.add_magnitudes(rows, dense_, stride_, x, rows_, y, columns);
    for (int64_t i = 0; i < rows_; ++i) {
      double total = rows[i];
      in_row(i, [&](int64_t j, double value) { total += std::abs(value * x[j]); });
      rows[i] = total;
      if (y)
        in_row(i, [columns, factor = y[i]](int64_t j, double value) {
          columns[j] += std::abs(value * factor);
        });
    }
  }

  // Adds M' diag(weights) M to the upper triangle of an n by n matrix. Not for a sparse one.
  void add_gram(const double* weights, double* out, int64_t n) const {
    if (!listed_) return linalg_.add_gram(out, n, dense_, weights, rows_);
    const int32_t* columns = pattern_.columns.data();
    for (int64_t i = 0; i < rows_; ++i) {
      for (int32_t a = pattern_.starts[i], end = pattern_.starts[i + 1]; a < end && weights[i] != 0; ++a) {
        const double factor = weights[i] * values_[a];
        double* target = out + columns[a] * stride_;
        for (int32_t b = a; b < end; ++b) target[columns[b]] += factor * values_[b];
      }
    }
  }

 private:
  template <class Visit>
  void in_row(int64_t i, Visit visit) const {
    const int32_t* columns = pattern_.columns.data();
    const double* values = values_.data();
    for (int32_t k = pattern_.starts[i], end = pattern_.starts[i + 1]; k < end; ++k)
      visit(columns[k], values[k]);
  }

  const Linalg& linalg_;
  const int64_t rows_, columns_, stride_;
  const bool sparse_;
  double* dense_;
  Pattern pattern_;
  std::vector<double> values_;
  std::vector<int32_t> diagonal_;  // of a sparse square one: the entries' indices, or -1
  bool listed_ = false;
  int64_t version_ = 0;
};

}  // namespace jaxopt_suite::qp
