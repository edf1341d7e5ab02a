// Goldfarb and Idnani's dual active-set method, for a definite P and multipliers that are
// limited by their rows' penalties.
//
// With P = U'U and W = inverse(U') C', the rows' values are linear in the multipliers,
// with the matrix M = W'W. Each step moves one violated row's multiplier while the active rows
// stay on their bounds, until that row holds or a multiplier reaches a limit. Unlike
// the Newton steps of the pure-JAX path this cannot cycle, but its many small steps suit
// only a CPU.
#pragma once

#include "qp_problem.h"

namespace jaxopt_suite::qp {

class ActiveSet {
 public:
  ActiveSet(Arena& arena, Problem& problem, bool used)
      : p_(problem), form_(problem.form), n_(p_.n), m_(p_.m), stride_(padded(m_)),
        capacity_(used ? std::min(n_, m_) : 0), root_(arena, form_.linalg, used * n_),
        active_root_(arena, form_.linalg, capacity_), white_(arena.take(used * padded(n_) * stride_)),
        columns_(arena.take((capacity_ + 1) * stride_)), diagonal_(arena.take(m_)),
        rows_(arena.take(m_)), y_(arena.take(m_)), change_(arena.take(m_)), x_(arena.take(n_)),
        work_(arena.take(n_)), half_(arena.take(capacity_)), rates_(arena.take(capacity_)),
        active_(arena.take<int64_t>(capacity_)), states_(arena.take<int32_t>(m_)),
        excused_(arena.take<bool>(m_)), trial_(arena, n_, m_) {}

  // Factors P and whitens the rows. Returns whether P is definite.
  bool factor() {
    copy(root_.u, form_.P.row(0), root_.stride * root_.stride);
    if (!root_.factor(n_, c_.pivot, false) || !is_regular()) return false;
    zero(white_, padded(n_) * stride_);
    for (int64_t i = 0; i < form_.stored; ++i) {
      for (int64_t j = 0; j < n_; ++j) white_[j * stride_ + i] = form_.C.row(i)[j];
    }
    for (int64_t j = 0; form_.shape.box && j < n_; ++j) white_[j * stride_ + form_.stored + j] = 1;
    form_.linalg.whiten(root_.u, root_.inverse, n_, white_, stride_);
    find_diagonal();
    return true;
  }

  // In place of that, takes U' and W, the latter with the columns of a box.
  template <class T>
  bool adopt(const T* lower, const T* white) {
    for (int64_t j = 0; j < n_; ++j) {
      const double pivot = lower[j * n_ + j];
      if (!(pivot * pivot > c_.pivot * form_.P.row(j)[j])) return false;
      root_.inverse[j] = 1 / pivot;
      for (int64_t k = j + 1; k < n_; ++k) root_.u[j * root_.stride + k] = lower[k * n_ + j];
      if (capacity_) std::copy_n(white + j * (form_.stored + n_), m_, white_ + j * stride_);
    }
    if (capacity_) find_diagonal();
    return is_regular();
  }

  // Starts from the rows that have a multiplier in `start`. kStalled asks for another method, and
  // kInfeasible for a proof from `conflict()`.
  Status run(const double* start, Point& best, Budget& budget) {
    begin(start);
    const int64_t limit = std::min<int64_t>(budget.limit, budget.steps + 4 * (n_ + m_));
    for (int64_t row; (row = most_violated()) >= 0;) {
      if (const Status status = add_row(row, budget, limit); status != kRunning) {
        finish(best);
        return status;
      }
    }
    finish(best);
    // Factors that came in float32, or an ill-conditioned P, need refinement.
    for (int round = 0; round < 3 && best.error() > (round ? 1 : 0.1); ++round) {
      refine();
      finish(best);
    }
    return best.passes() ? kSolved : kStalled;
  }

  const double* conflict() const { return change_; }

 private:
  bool is_regular() {
    double inverse_pivot = 0;  // qp/_problem.py says why large pivots are safe
    for (int64_t j = 0; j < n_; ++j) {
      inverse_pivot = std::max(inverse_pivot, root_.inverse[j] * root_.inverse[j] * form_.P.row(j)[j]);
    }
    if (inverse_pivot * c_.safe_pivot * c_.rounding / 4 < 1) return true;
    return form_.is_regular([&](double* x) {
      root_.solve_lower(x, n_);
      zero(x + n_, padded(n_) - n_);
      root_.solve_upper(x, n_);
    });
  }

  // Here y_ is the multiplier divided by the curvature, so that the factors fit any scale.
  double limit_of(int64_t i) const { return p_.penalty[i] / form_.curvature; }
  bool two_sided(int64_t i) const { return p_.lower[i] == p_.upper[i]; }
  double low(int64_t i, int32_t side) const { return side < 0 || two_sided(i) ? -limit_of(i) : 0; }
  double high(int64_t i, int32_t side) const { return side > 0 || two_sided(i) ? limit_of(i) : 0; }
  double* column(int64_t k) const { return columns_ + k * stride_; }

  void release(int64_t i, double y) {
    y_[i] = y;
    states_[i] = y == 0 ? 0 : y > 0 ? kSaturated : -kSaturated;
  }

  void find_diagonal() {
    zero(diagonal_, m_);
    for (int64_t j = 0; j < n_; ++j) {
      const double* row = white_ + j * stride_;
      for (int64_t i = 0; i < m_; ++i) diagonal_[i] += row[i] * row[i];
    }
  }

  // Puts M's column of a row after those of the active rows.
  void fetch(int64_t row) {
    zero(column(count_), stride_);
    form_.linalg.combine(column(count_), white_, stride_, white_ + row, stride_, n_);
  }

  // Returns the pivot that activating the fetched row would give, or 0 if it is dependent.
  double pivot_of(int64_t row) {
    zero(half_, padded(capacity_));
    for (int64_t k = 0; k < count_; ++k) half_[k] = column(count_)[active_[k]];
    active_root_.solve_lower(half_, count_);
    zero(half_ + count_, padded(count_) - count_);
    double pivot = diagonal_[row];
    for (int64_t k = 0; k < count_; ++k) pivot -= half_[k] * half_[k];
    return count_ < capacity_ && pivot > 1e-12 * diagonal_[row] ? pivot : 0;
  }

  void activate(int64_t row, int32_t side, double pivot) {
    for (int64_t k = 0; k < count_; ++k) active_root_.u[k * active_root_.stride + count_] = half_[k];
    active_root_.inverse[count_] = 1 / std::sqrt(pivot);
    active_[count_++] = row;
    states_[row] = side;
  }

  // Removes the k-th active row, and restores the triangle by Givens rotations.
  void drop(int64_t k) {
    const int64_t stride = active_root_.stride;
    double* u = active_root_.u;
    for (int64_t r = 0; r < count_; ++r) {
      double* row = u + r * stride;
      row[r] = 1 / active_root_.inverse[r];
      const int64_t from = std::max(k + 1, r);
      std::copy(row + from, row + count_, row + from - 1);
      row[count_ - 1] = 0;
    }
    --count_;
    for (int64_t r = k; r < count_; ++r) {
      double *a = u + r * stride, *b = a + stride;
      const double inverse = 1 / std::sqrt(a[r] * a[r] + b[r] * b[r]);
      const double c = a[r] * inverse, s = b[r] * inverse;
      for (int64_t j = r + 1; j < count_; ++j) {
        const double rotated = c * a[j] + s * b[j];
        b[j] = c * b[j] - s * a[j], a[j] = rotated;
      }
      b[r] = 0, active_root_.inverse[r] = inverse, active_[r] = active_[r + 1];
    }
    std::copy(column(k + 1), column(count_ + 2), column(k));
  }

  // Sets rates_ to the change in the active multipliers that takes `rates_` off those rows.
  void solve_active() {
    zero(rates_ + count_, padded(capacity_) - count_);
    active_root_.solve_lower(rates_, count_);
    zero(rates_ + count_, padded(count_) - count_);
    active_root_.solve_upper(rates_, count_);
  }

  // Sets work_ to inverse(U') (P x + q + C'y), at x = 0 or at x_.
  void white_gradient(bool at_x) {
    zero(work_, n_);
    if (at_x) form_.P.multiply(x_, work_);
    for (int64_t j = 0; j < n_; ++j) work_[j] += p_.q[j] / form_.curvature;
    form_.add_vjp(y_, work_);
    root_.solve_lower(work_, n_);
    zero(work_ + n_, padded(n_) - n_);
  }

  // Sets x_ and rows_ to those of y_.
  void recover() {
    white_gradient(false);
    root_.solve_upper(work_, n_);
    for (int64_t j = 0; j < n_; ++j) x_[j] = -work_[j];
    form_.jvp(x_, rows_);
  }

  void begin(const double* start) {
    count_ = 0;
    zero(active_root_.u, active_root_.stride * active_root_.stride);
    for (int64_t i = 0; i < m_; ++i) {
      const int32_t side = start[i] < 0 ? -1 : 1;
      y_[i] = 0, states_[i] = 0, excused_[i] = false;
      if ((start[i] == 0 && !two_sided(i)) || std::isinf(p_.bound(i, side))) continue;
      if (std::abs(start[i]) >= p_.penalty[i]) {
        release(i, side * limit_of(i));
        continue;
      }
      fetch(i);
      if (const double pivot = pivot_of(i); pivot > 1e-8 * diagonal_[i]) activate(i, side, pivot);
    }
    // Drop rows until all the multipliers are within their limits.
    for (bool again = true; again;) {
      recover();
      for (int64_t k = 0; k < count_; ++k) {
        rates_[k] = rows_[active_[k]] - p_.bound(active_[k], states_[active_[k]]);
      }
      solve_active();
      again = false;
      for (int64_t k = count_ - 1; k >= 0; --k) {
        const int64_t i = active_[k];
        const double kept = clip(rates_[k], low(i, states_[i]), high(i, states_[i]));
        if (kept != rates_[k]) release(i, kept), drop(k), again = true;
      }
    }
    for (int64_t k = 0; k < count_; ++k) y_[active_[k]] = rates_[k], rates_[k] = -rates_[k];
    form_.linalg.combine(rows_, columns_, stride_, rates_, 1, count_);
  }

  // How far a row that is not active is on the wrong side of its bound, signed.
  double defect(int64_t i) const {
    if (states_[i] == 0) return rows_[i] - clip(rows_[i], p_.lower[i], p_.upper[i]);
    const double beyond = rows_[i] - p_.bound(i, states_[i]);
    return beyond * states_[i] < 0 ? beyond : 0;
  }

  int64_t most_violated() const {
    int64_t found = -1;
    double most = 0;
    for (int64_t i = 0; i < m_; ++i) {
      const double amount = defect(i), score = amount * amount / (diagonal_[i] + 1e-30);
      const bool open = (std::abs(states_[i]) != kActive) & !excused_[i] &
                        (std::abs(amount) > 1e-13 * (1 + std::abs(rows_[i])));
      if (open & (score > most)) most = score, found = i;
    }
    return found;
  }

  Status add_row(int64_t row, Budget& budget, int64_t limit) {
    const double sign = defect(row) > 0 ? 1 : -1;
    const int32_t side = states_[row] ? states_[row] / kSaturated : int32_t(sign);
    const double end = sign > 0 ? high(row, side) : low(row, side);
    fetch(row);
    for (bool first = true; budget.steps < limit; first = false) {
      const double pivot = pivot_of(row), amount = sign * (rows_[row] - p_.bound(row, side));
      // A row that the active ones imply is violated by rounding alone.
      if (first && pivot == 0 && amount <= 0.1 * c_.rtol * (1 + std::abs(rows_[row]))) {
        excused_[row] = true;
        return kRunning;
      }
      ++budget.steps;
      copy(rates_, half_, padded(capacity_));
      active_root_.solve_upper(rates_, count_);
      const double full = pivot > 0 ? std::max(amount, 0.0) / pivot : kInf;
      double length = std::min(full, sign * (end - y_[row])), stop = 0;
      int64_t blocker = -1;
      for (int64_t k = 0; k < count_; ++k) {
        const int64_t i = active_[k];
        const double rate = rates_[k] *= -sign;
        const double edge = rate > 0 ? high(i, states_[i]) : low(i, states_[i]);
        const bool moves = rate * rate * diagonal_[i] > 1e-20 * diagonal_[row];
        if (moves & (std::abs(edge - y_[i]) < length * std::abs(rate))) {
          length = std::abs((edge - y_[i]) / rate), blocker = k, stop = edge;
        }
      }
      if (length == kInf) {
        zero(change_, m_);
        for (int64_t k = 0; k < count_; ++k) change_[active_[k]] = rates_[k];
        change_[row] = sign;
        return kInfeasible;
      }
      for (int64_t k = 0; k < count_; ++k) y_[active_[k]] += length * rates_[k], rates_[k] *= -length;
      const double own = -sign * length;
      y_[row] -= own;
      form_.linalg.combine(rows_, columns_, stride_, rates_, 1, count_);
      for (int64_t i = 0; i < m_; ++i) rows_[i] += own * column(count_)[i];
      if (blocker < 0) {
        if (length == full) activate(row, side, pivot);
        else release(row, end);
        return kRunning;
      }
      release(active_[blocker], stop);
      drop(blocker);
      std::fill_n(excused_, m_, false);
    }
    return kStalled;
  }

  // One Newton step on the conditions of the active rows, from their true residuals.
  void refine() {
    white_gradient(true);
    root_.solve_upper(work_, n_);
    for (int64_t j = 0; j < n_; ++j) x_[j] -= work_[j];
    form_.jvp(x_, rows_);
    for (int64_t k = 0; k < count_; ++k) {
      rates_[k] = rows_[active_[k]] - p_.bound(active_[k], states_[active_[k]]);
    }
    solve_active();
    zero(change_, m_), zero(work_, n_);
    for (int64_t k = 0; k < count_; ++k) y_[active_[k]] += change_[active_[k]] = rates_[k];
    form_.add_vjp(change_, work_);
    root_.solve_lower(work_, n_);
    zero(work_ + n_, padded(n_) - n_);
    root_.solve_upper(work_, n_);
    for (int64_t j = 0; j < n_; ++j) x_[j] -= work_[j];
    refined_ = true;
  }

  void finish(Point& best) {
    if (!refined_) recover();
    refined_ = false;
    copy(trial_.x, x_, n_);
    for (int64_t i = 0; i < m_; ++i) trial_.y[i] = y_[i] * form_.curvature;
    p_.measure(trial_);
    if (trial_.beats(best)) std::swap(best, trial_);
  }

  Problem& p_;
  Matrices& form_;
  const Constants& c_ = form_.constants;
  const int64_t n_, m_, stride_, capacity_;
  Cholesky root_, active_root_;  // of P, and of M on the active rows
  double *white_, *columns_, *diagonal_, *rows_, *y_, *change_, *x_, *work_, *half_, *rates_;
  int64_t *active_, count_ = 0;
  int32_t* states_;
  bool *excused_, refined_ = false;
  Point trial_;
};

}  // namespace jaxopt_suite::qp
