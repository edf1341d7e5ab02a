// Equilibrates the matrices of a QP: the counterpart of qp/_scaling.py, which explains it.
#pragma once

#include "qp_matrices.h"

namespace jaxopt_suite::qp {

// P becomes cost D P D, and C becomes E C D. The cost is the same within each block.
class Scaling {
 public:
  Scaling(Arena& arena, Matrices& form)
      : variables(arena.take(form.n)), rows(arena.take(form.m)), cost(arena.take(form.n + 1)),
        curvature(arena.take(form.n + 1)), variable_block(arena.take<int32_t>(form.n)),
        row_block(arena.take<int32_t>(form.m)), form_(form), n_(form.n), stored_(form.stored),
        d_(arena.take(n_)), e_(arena.take(form.m)), of_p_(arena.take(n_)), norms_(arena.take(n_)),
        sums_(arena.take(2 * (n_ + stored_) + n_)), counts_(arena.take(2 * n_ + stored_)),
        totals_(arena.take(2 * n_ + stored_)) {}

  // Ruiz's method on the matrices as one block.
  void equilibrate() {
    reset();
    apply(find_ruiz(c_.scaling_passes));
  }

  // The same, with scales that were found before.
  template <class T>
  void adopt(T given_cost, const T* given_variables, const T* given_rows) {
    reset();
    std::copy_n(given_variables, n_, d_), std::copy_n(given_rows, stored_, e_);
    const auto is_finite = [](double x) { return std::isfinite(x); };
    finite = std::all_of(form_.P.row(0), form_.P.row(n_), is_finite) &&
             std::all_of(form_.C.row(0), form_.C.row(stored_), is_finite);
    apply(given_cost);
  }

  // A scaling that does not depend on the units that the problem came in.
  void equilibrate_blocks() {
    reset();
    find_blocks();
    find_ruiz(1);
    // A row with one entry weighs 1 in its column at any scale, and so makes any units look even.
    if (finite && (!even_ || form_.C.has_row_of_one_entry())) {
      find_geometric();
      apply(0);
      find_ruiz(c_.scaling_passes);
    }
    apply(0);
  }

  double *variables, *rows;    // D and E
  double *cost, *curvature;    // by block; the latter is 1, or 0 where P is
  int32_t *variable_block, *row_block, blocks = 1;
  bool finite = true;

 private:
  void reset() {
    std::fill_n(variables, n_, 1), std::fill_n(rows, form_.m, 1), std::fill_n(cost, n_ + 1, 1);
    std::fill_n(variable_block, n_, 0), std::fill_n(row_block, form_.m, 0);
    blocks = 1, form_.curvature = 1;
  }

  // Multiplies in d_ and e_. Without a cost, each block's largest entry of P becomes about 1.
  void apply(double common_cost) {
    if (!finite) return;
    zero(curvature, blocks);
    for (int64_t j = 0; j < n_; ++j) {
      double& most = curvature[variable_block[j]];
      most = std::max(most, std::abs(form_.P.diagonal(j)) * d_[j] * d_[j]);
    }
    for (int32_t k = 0; k < blocks; ++k) {
      cost[k] *= sums_[k] = common_cost ? common_cost : power_of_two(inverse_or_one(curvature[k]));
      curvature[k] = curvature[k] > 0;
    }
    for (int64_t j = 0; j < n_; ++j) of_p_[j] = sums_[variable_block[j]] * d_[j], variables[j] *= d_[j];
    for (int64_t i = 0; i < form_.m; ++i) {
      rows[i] = i < stored_ ? rows[i] * e_[i] : 1 / variables[i - stored_];
    }
    form_.rescale(of_p_, d_, e_);
  }

  // Rows without an entry form the last block.
  void find_blocks() {
    int32_t* parent = variable_block;
    std::iota(parent, parent + n_, 0), std::fill_n(row_block, stored_, -1);
    const auto root = [=](int32_t j) {
      while (parent[j] != j) j = parent[j] = parent[parent[j]];
      return j;
    };
    int64_t count = n_;
    const auto join = [&](int32_t a, int32_t b) {
      if (count == 1 || (a = root(a)) == (b = root(b))) return;
      parent[std::max(a, b)] = std::min(a, b), --count;
    };
    if (!form_.P.listed()) for (int64_t j = 0; j < n_; ++j) if (form_.P.row(0)[j] != 0) join(0, j);
    if (count == 1) return reset();
    form_.P.for_each([&](int64_t i, int64_t j, double) { join(i, j); });
    form_.C.for_each([&](int64_t i, int64_t j, double) {
      if (row_block[i] < 0) row_block[i] = j;
      else join(row_block[i], j);
    });
    blocks = 0;
    for (int64_t j = 0; j < n_; ++j) parent[j] = parent[j] == j ? blocks++ : parent[parent[j]];
    for (int64_t i = 0; i < form_.m; ++i) {
      const int64_t j = i < stored_ ? row_block[i] : i - stored_;
      row_block[i] = j < 0 ? blocks : variable_block[j];
    }
    ++blocks;
  }

  // Sets d_ and e_ by Curtis and Reid's least squares on the logarithms, over the rows of P and C.
  void find_geometric() {
    const int64_t all = n_ + stored_;
    double *row_logs = sums_, *row_sums = sums_ + all, *column_sums = sums_ + 2 * all;
    const auto every = [&](auto visit) {
      form_.P.for_each(visit);
      form_.C.for_each([&](int64_t i, int64_t j, double value) { visit(n_ + i, j, value); });
    };
    zero(totals_, all + n_);
    every([&](int64_t i, int64_t j, double value) {
      totals_[i] += std::abs(value), totals_[all + j] += std::abs(value);
    });
    zero(sums_, 2 * all + n_), zero(counts_, all + n_), zero(d_, n_);
    std::vector<int32_t>& columns = counted_;
    columns.clear();
    every([&](int64_t i, int64_t j, double value) {
      const double noise = c_.noise * std::min(totals_[i], totals_[all + j]);
      if (!(std::abs(value) > std::max(noise, c_.roundoff * totals_[i]))) return;
      const double size = exponent(value);
      row_sums[i] += size, column_sums[j] += size, ++counts_[i], ++counts_[all + j], columns.push_back(j);
    });
    // A row of C with one entry says nothing of its column, and would only slow the sweeps.
    const auto is_bound = [&](int64_t i) { return i >= n_ && counts_[i] == 1; };
    for (int64_t i = 0, first = 0; i < all; first += counts_[i++]) {
      if (is_bound(i)) column_sums[columns[first]] -= row_sums[i], --counts_[all + columns[first]];
    }
    for (int pass = 0; pass < c_.scaling_passes; ++pass) {
      copy(of_p_, column_sums, n_);
      for (int64_t i = 0, first = 0; i < all; first += counts_[i++]) {
        const int32_t *begin = columns.data() + first, *end = begin + int64_t(counts_[i]);
        double total = row_sums[i];
        for (const int32_t* j = begin; j != end; ++j) total += d_[*j];
        total = row_logs[i] = total / -std::max(counts_[i], 1.0);
        for (const int32_t* j = begin; j != end && !is_bound(i); ++j) of_p_[*j] += total;
      }
      double change = 0;
      for (int64_t j = 0; j < n_; ++j) {
        const double next = -of_p_[j] / std::max(counts_[all + j], 1.0);
        change = std::max(change, std::abs(next - d_[j])), d_[j] = next;
      }
      if (change < 0.1) break;
    }
    for (int64_t j = 0; j < n_; ++j) d_[j] = std::exp2(std::round(d_[j]));
    for (int64_t i = 0; i < stored_; ++i) e_[i] = std::exp2(std::round(row_logs[n_ + i]));
  }

  // Sets d_ and e_, and returns the cost, by Ruiz's method in the 2-norm. The loop works on their squares.
  double find_ruiz(int passes) {
    double *d = d_, size = 0;
    const double limit = c_.scale_limit * c_.scale_limit;
    std::fill_n(d, n_, 1.0);
    for (int pass = 1;; ++pass) {
      zero(norms_, padded(n_));
      form_.P.multiply_squares(d, of_p_, nullptr);
      form_.C.multiply_squares(d, e_, norms_);
      double total = 0, mean = 0;
      for (int64_t j = 0; j < n_; ++j) total += of_p_[j] *= d[j];
      for (int64_t i = 0; i < stored_; ++i) total += e_[i];
      finite = std::isfinite(total);
      size = largest(of_p_, n_);
      double weight = 1;
      for (int64_t j = 0; j < n_; ++j) weight = std::max(weight, norms_[j] *= d[j]);
      const auto [least, most] = std::minmax_element(norms_, norms_ + n_);
      even_ = *most <= 100 * *least &&
              std::all_of(of_p_, of_p_ + n_, [=](double own) { return own == 0 || size <= 1e6 * own; });
      for (int64_t j = 0; j < n_; ++j) {
        norms_[j] += of_p_[j] * (inverse_or_one(size) * weight);
        mean += norms_[j] / n_;
      }
      for (int64_t j = 0; j < n_; ++j) norms_[j] *= norms_[j] > c_.roundoff * c_.roundoff * mean;
      const bool uneven = std::any_of(norms_, norms_ + n_, [=](double norm) {
        return norm > 4 * mean || (norm > 0 && norm < mean / 4);
      });
      even_ &= !uneven;
      if (!finite || !uneven || pass == passes) break;
      for (int64_t j = 0; j < n_; ++j) {
        if (norms_[j] > 0) d[j] = clip(d[j] * std::sqrt(mean / norms_[j]), 1 / limit, limit);
      }
    }
    for (int64_t j = 0; j < n_; ++j) d[j] = power_of_two(std::sqrt(d[j]));
    for (int64_t i = 0; i < stored_; ++i) {
      e_[i] = power_of_two(std::sqrt(inverse_or_one(e_[i])));
    }
    return power_of_two(std::sqrt(inverse_or_one(size)));
  }

  Matrices& form_;
  const Constants& c_ = form_.constants;
  const int64_t n_, stored_;
  double *d_, *e_, *of_p_, *norms_, *sums_, *counts_, *totals_;
  std::vector<int32_t> counted_;  // the columns of the entries that the geometric scaling goes by
  bool even_ = false;  // whether the last pass found C's columns of similar size, and P's too
};

}  // namespace jaxopt_suite::qp
