// From an approximate solution to an exact one: the counterpart of qp/_polish.py.
#pragma once

#include "qp_kkt.h"

namespace jaxopt_suite::qp {

// What a polish looks for. A Farkas vector has no x, and a ray no multipliers.
enum Sought { kSolution, kFarkas, kRay };

class Polisher {
 public:
  Polisher(Arena& arena, Matrices& form)
      : dx(arena.take(form.n)), dy(arena.take(form.m)), drift(arena.take(form.n)), form_(form),
        n_(form.n), m_(form.m), kkt_(arena, form), trial_(arena, n_, m_), x_(arena.take(n_)),
        y_(arena.take(m_)), rows_(arena.take(m_)), target_rows_(arena.take(m_)),
        row_terms_(arena.take(m_)), lengths_(arena.take(m_)), work_(arena.take(n_)),
        terms_(arena.take(n_)), rest_(arena.take(n_)), flat_(arena.take(n_)),
        flat_y_(arena.take(m_)), states_(arena.take<int32_t>(m_)), next_(arena.take<int32_t>(m_)) {}

  int many_rounds() const {
    const double affordable = form_.augmented() ? std::max(1e5 / (n_ + m_), kFewRounds) : kInf;
    return int(std::min({2.0 * (n_ + m_) + 10, c_.most_rounds, affordable}));
  }

  // Starts from (x, y) and a guess of the rows' states. What beats `best` replaces it.
  void run(Problem& p, const double* x, const double* y, const int32_t* states, int rounds,
           Point& best, Sought sought = kSolution) {
    copy(x_, x, n_), copy(y_, y, m_), std::copy_n(states, m_, states_);
    const double goal = sought == kSolution ? kGoal / std::max(p.rtol, kGoal) : 1;
    // At the first and the last try, a point that meets the test is only confirmed.
    const bool confirms = best.error() <= 1 && rounds >= many_rounds();
    const double noise = sought != kSolution ? p.rtol / 8 : std::max(confirms * p.rtol, kRounding);
    // Later levels are spent only on more than the rounding of the data.
    const double enough = sought == kSolution && !confirms ? 16 * c_.rounding / p.rtol : kInf;
    bool passed = false, inflated = false, shrunk = false;
    double gap = 0;  // of the last point, if all else passes
    slopes = settled = false;
    zero(drift, n_);
    for (int round = 0, level = 0; round < rounds; ++round) {
      solve_on_active_rows(p, level, p.exact && form_.definite ? kRounding : noise);
      // Under an ill-conditioned P, refinement stops at an error that only the gap shows.
      if (level > 0 && gap > kWideGap) kkt_.iterate(dx, dy, kFewRefinements);
      if (!std::isfinite(std::accumulate(dx, dx + n_, 0.0))) copy(dx, x_, n_), copy(dy, y_, m_);
      copy(trial_.x, dx, n_), copy(trial_.y, dy, m_);
      if (sought != kSolution) sought == kRay ? zero(trial_.y, m_) : zero(trial_.x, n_);
      p.measure(trial_, goal);
      const double error = trial_.error();
      const bool solves = std::max(trial_.errors[kPrimal], trial_.errors[kDual]) <= 1;
      gap = p.tests_gap() && solves && form_.curvature > 0 ? trial_.relative[kGap] : 0;
      const bool tilted = sought == kSolution && !form_.definite && trial_.errors[kDual] > kTilted;
      bool shrinks = false;
      if (error <= 1) rounds = many_rounds();
      if (error <= 1 && sought == kSolution && (trial_.doubtful || !form_.definite)) {
        find_flat_part(level);
        if ((slopes = trial_.doubtful = hides_slope(p))) return std::swap(best, trial_);
        // Where size has mattered once, barely passing may again be due to it.
        inflated |= shrinks = is_oversized(p) || (inflated && error > 0.25);
        // Shrinking from a moderate size may cycle between rows, so it ends halfway.
        const bool optional = trial_.errors[kDual] > kTilted / 10 && 2 * round < rounds;
        const double most = c_.oversize * c_.rtol / c_.rounding;
        const double needless = !optional ? most : shrunk ? c_.needless_size : 1;
        shrunk |= shrinks |= is_level_ && largest(flat_, n_) > needless;
      }
      if (shrinks) {
        if (largest(flat_, n_) > largest(drift, n_)) copy(drift, flat_, n_);
        for (int64_t j = 0; j < n_; ++j) dx[j] = (x_[j] = trial_.x[j]) - flat_[j];
        for (int64_t i = 0; i < m_; ++i) dy[i] = (y_[i] = trial_.y[i]) - flat_y_[i];
      } else {
        if (trial_.beats(best) || (error <= 1 && !passed)) std::swap(best, trial_);
        passed |= error <= 1;
      }
      const double length = first_block(p, sought, noise);
      move(length);
      settled |= error <= 1 && !shrinks && (length == 1 || error <= goal);
      if (shrinks) level = 0;
      else if (error <= goal) return;
      else if (length < 1 || (passed && tilted && slides(p, level, noise))) continue;
      else if ((passed && error <= enough && gap <= kWideGap) || ++level == Kkt::kLevels) return;
    }
  }

  // Changes the states of all rows at once, until none changes: the primal-dual active-set method
  // (Hintermueller, Ito and Kunisch, 2002). It is fast or it fails, so it gives up early. If it
  // returns true, `run` must follow from its result.
  bool settle(const Problem& p, double* x, double* y, int32_t* states, Budget& budget) {
    const double* weights = kkt_.weights();
    for (int64_t round = 0, fewest = m_ + 1, most = 0, waited = 0;
         round < kFewRounds && waited < kPatience && !budget.spent(); ++round) {
      ++budget.steps;
      for (int64_t i = 0; i < m_; ++i) kkt_.delta[i] = std::abs(states[i]) == kActive ? 0 : kInf;
      kkt_.factor(0);
      for (int64_t i = 0; i < m_; ++i) {
        y[i] = weights[i] ? 0 : -p.fixed(i, states[i]),
        rows_[i] = weights[i] ? weights[i] * p.bound(i, states[i]) : 0;
      }
      for (int64_t j = 0; j < n_; ++j) x[j] = -p.q[j];
      if (largest(y, m_) > 0) form_.add_vjp(y, x);
      form_.solve(x, rows_, target_rows_), form_.jvp(x, rows_);
      int64_t changes = 0;
      for (int64_t i = 0; i < m_; ++i) {
        const int32_t state = states[i], side = state < 0 ? -1 : 1;
        y[i] = weights[i] ? weights[i] * (target_rows_[i] - p.bound(i, state)) : -y[i];
        if (state == 0)
          states[i] = (rows_[i] > p.upper[i] + kDualRegularization) -
                      (rows_[i] < p.lower[i] - kDualRegularization);
        else if (!weights[i]) states[i] = side * (rows_[i] - p.bound(i, state)) < 0 ? side : state;
        else if (side * y[i] < 0 && !p.equality(i)) states[i] = 0;
        else if (std::abs(y[i]) > p.penalty[i]) states[i] = y[i] > 0 ? kSaturated : -kSaturated;
        changes += states[i] != state;
      }
      if (changes == 0) return factored_ = std::isfinite(std::accumulate(x, x + n_, 0.0));
      // Many changes must about halve in each round.
      if (changes > std::max<int64_t>((most = std::max(most, changes)) * 4 >> round, kFewChanges)) break;
      waited = changes < fewest ? 0 : waited + 1, fewest = std::min(fewest, changes);
    }
    return false;
  }

  bool settled = false;  // whether a point has passed with no row left to change its state
  bool slopes = false;  // whether the objective is known to fall along dx
  double *dx, *dy;  // the last step, which may point to a certificate
  double* drift;    // the largest flat part that was removed from a point

 private:
  static constexpr double kFewRounds = 20;  // for a large sparse problem, as each is a factorization
  static constexpr int kPatience = 4;              // rounds of `settle` without fewer changes
  static constexpr int kFewChanges = 30;
  static constexpr double kWideGap = 1e-7;  // beside the objective, after a Newton step
  static constexpr int kFewRefinements = 8;
  static constexpr double kGoal = 16 * kRounding;
  // An error in the gradient that passes the test, but is more than float32 data is rounded by.
  static constexpr double kTilted = 0.1;
  // The fraction of `oversize` from which the rounding of cancelling multipliers hides a slope.
  static constexpr double kCancelling = 0.04;

  // Leaves the solution in dx and dy.
  void solve_on_active_rows(const Problem& p, int level, double noise) {
    for (int64_t j = 0; j < n_; ++j) kkt_.f[j] = -p.q[j];
    for (int64_t i = 0; i < m_; ++i) {
      const bool active = std::abs(states_[i]) == kActive;
      kkt_.delta[i] = active ? 0 : kInf;
      kkt_.g[i] = active ? p.bound(i, states_[i]) : 0;
      if (!active) y_[i] = p.fixed(i, states_[i]);
    }
    copy(dx, x_, n_), copy(dy, y_, m_);
    if (!std::exchange(factored_, false)) kkt_.factor(level);
    kkt_.solve(dx, dy, noise);
  }

  // The ratio test: how far towards that solution every row keeps its state.
  double first_block(const Problem& p, Sought sought, double noise) {
    form_.jvp(x_, rows_), form_.jvp(dx, target_rows_);
    form_.magnitudes(dx, dy, row_terms_, terms_);
    double length = 1;
    for (int64_t i = 0; i < m_; ++i) {
      const int32_t state = states_[i];
      const bool active = std::abs(state) == kActive;
      double low = p.lower[i], high = p.upper[i];
      if (active) {
        low = state < 0 || p.equality(i) ? -p.penalty[i] : 0;
        high = state > 0 || p.equality(i) ? p.penalty[i] : 0;
      } else if (state != 0) {
        low = state > 0 ? p.upper[i] : -kInf, high = state > 0 ? kInf : p.lower[i];
      }
      const double from = active ? y_[i] : rows_[i], to = active ? dy[i] : target_rows_[i];
      const double edge = clip(to, low, high), beyond = std::abs(to - edge);
      lengths_[i] = kInf;
      if (sought == (active ? kRay : kFarkas)) continue;
      if (!(beyond > (active ? 0 : noise * row_terms_[i]))) continue;
      const int32_t side = to > edge ? 1 : -1;
      const double ahead = std::max(side * (edge - from), 0.0);
      length = std::min(length, lengths_[i] = std::min(ahead / (ahead + beyond), 1 - kEps));
      if (active) next_[i] = edge == 0 ? 0 : side * kSaturated;
      else next_[i] = state == 0 ? side : state / kSaturated;
    }
    return length;
  }

  // Goes that far, and leaves the whole step in dx and dy.
  void move(double length) {
    for (int64_t j = 0; j < n_; ++j) x_[j] += length * (dx[j] -= x_[j]);
    for (int64_t i = 0; i < m_; ++i) {
      y_[i] += length * (dy[i] -= y_[i]);
      if (lengths_[i] <= length) states_[i] = next_[i];
    }
  }

  // Refinement only creeps down a slight flat slope. Follows it if a row nearby ends it.
  bool slides(const Problem& p, int level, double noise) {
    solve_on_active_rows(p, level, noise);
    for (int64_t j = 0; j < n_; ++j) dx[j] -= x_[j];
    const double creep = largest(dx, n_);
    if (!(creep > 1e-3)) return false;
    for (int64_t j = 0; j < n_; ++j) dx[j] = x_[j] + c_.needless_size / creep * dx[j];
    copy(dy, y_, m_);
    const double length = first_block(p, kSolution, noise);
    if (length < 1) move(length);
    return length < 1;
  }

  // The part of x and that of y in the null space of the KKT system.
  void find_flat_part(int level) {
    if (level > 0) kkt_.factor(0);  // later levels resolve what is only rounding
    copy(flat_, trial_.x, n_), zero(kkt_.f, n_), zero(kkt_.g, m_);
    for (int64_t i = 0; i < m_; ++i) flat_y_[i] = std::abs(states_[i]) == kActive ? trial_.y[i] : 0;
    kkt_.iterate(flat_, flat_y_, 3);
    // Where rounding has made the curvature negative, that iteration overshoots.
    const double square = std::inner_product(flat_, flat_ + n_, flat_, 0.0);
    const double overlap = std::inner_product(flat_, flat_ + n_, trial_.x, 0.0);
    for (int64_t j = 0; overlap > 0 && overlap < square && j < n_; ++j) flat_[j] *= overlap / square;
    // Where it has made it positive, a fraction is left behind.
    for (int pass = 0; pass < 3 && overlap > square && largest(flat_, n_) > c_.needless_size; ++pass) {
      for (int64_t j = 0; j < n_; ++j) rest_[j] = trial_.x[j] - flat_[j];
      zero(rows_, m_), kkt_.iterate(rest_, rows_, 3);
      for (int64_t j = 0; j < n_; ++j) flat_[j] += rest_[j];
    }
  }

  // Whether that part is so large that the test cannot see the slope along it. If so, it
  // becomes the last step.
  bool hides_slope(const Problem& p) {
    is_level_ = false;
    if (largest(flat_, n_) <= 1) return false;
    // The gradient along that part, and its terms, at x and y less a fraction of it.
    const auto along = [&](double fraction) {
      for (int64_t j = 0; j < n_; ++j) rest_[j] = trial_.x[j] - fraction * flat_[j];
      for (int64_t i = 0; i < m_; ++i) rows_[i] = trial_.y[i] - fraction * flat_y_[i];
      form_.hvp(rest_, work_), form_.add_vjp(rows_, work_);
      form_.magnitudes(rest_, rows_, row_terms_, terms_);
      double slope = 0, terms = 0;
      for (int64_t j = 0; j < n_; ++j) {
        slope += (work_[j] + p.q[j]) * flat_[j];
        terms += (terms_[j] + std::abs(p.q[j])) * std::abs(flat_[j]);
      }
      return std::pair(slope, terms);
    };
    const auto [slope, slope_terms] = along(1);
    if ((is_level_ = !(std::abs(slope) > c_.slope * slope_terms))) return false;
    const auto [seen, seen_terms] = along(0);
    const double rounding = c_.rounding * seen_terms;
    if (std::abs(seen) + rounding < 0.5 * std::abs(slope)) return false;
    for (int64_t j = 0; j < n_; ++j) work_[j] = slope < 0 ? flat_[j] : -flat_[j];
    // In double precision x may solve float32 data exactly. That will do unless it lies on a ray.
    form_.jvp(work_, rows_);
    for (int64_t i = 0; std::abs(seen) < 1e-3 * std::abs(slope) && i < m_; ++i) {
      if (p.hard(i) && std::abs(p.admissible(i, rows_[i], kInf)) > 0.1 * largest(work_, n_)) return false;
    }
    copy(dx, work_, n_);
    return true;
  }

  // Whether a row holds only by the tolerance that this part adds, or y is too large.
  bool is_oversized(const Problem& p) {
    // In double precision a far solution needs no tolerance from terms that cancel.
    if (p.exact && trial_.errors[kDual] > kTilted && largest(trial_.x, n_) > c_.oversize) return true;
    const double size = largest(flat_y_, m_);
    if (size > c_.oversize && trial_.relative[kDual] > p.rtol) return true;
    if (size > kCancelling && multipliers_cancel(p, size)) return true;
    if (largest(flat_, n_) <= c_.usual_size) return false;
    for (int64_t j = 0; j < n_; ++j) work_[j] = trial_.x[j] - flat_[j];
    form_.magnitudes(work_, flat_y_, rows_, terms_);
    form_.magnitudes(flat_, flat_y_, row_terms_, terms_);
    for (int64_t i = 0; i < m_; ++i) {
      const double excess = std::max(trial_.rows[i] - p.upper[i], p.lower[i] - trial_.rows[i]);
      const double rest = clip(rows_[i], 1, p.exact ? c_.oversize : c_.usual_terms);
      const double tolerance = p.atol / p.row_unit[i] + p.rtol * rest;
      if (trial_.violation[i] == 0 && excess + kEps * row_terms_[i] > tolerance) return true;
    }
    return false;
  }

  // Whether the flat part of y cancels, and dwarfs the other terms of the entries that it is in.
  bool multipliers_cancel(const Problem& p, double size) {
    zero(work_, n_), form_.add_vjp(flat_y_, work_);
    if (largest(work_, n_) > 16 * c_.rounding * size) return false;
    // A row at a time, a large problem would run out of rounds. So there that part stays if it is
    // moderate, or if the point would pass without its terms.
    const bool unused = largest(work_, n_) < p.rtol && trial_.error() * size < 1;
    if (n_ + m_ > c_.most_rounds && (size <= c_.oversize || unused)) return false;
    zero(rest_, n_), form_.magnitudes(rest_, flat_y_, rows_, work_);
    for (int64_t i = 0; i < m_; ++i) target_rows_[i] = trial_.y[i] - flat_y_[i];
    form_.magnitudes(trial_.x, target_rows_, rows_, terms_);
    double others = 0;
    for (int64_t j = 0; j < n_; ++j) {
      if (work_[j] > kCancelling * size) others = std::max(others, terms_[j] + std::abs(p.q[j]));
    }
    return size > kCancelling * c_.oversize * (others > c_.noise ? std::min(others, 1.0) : 1);
  }

  Matrices& form_;
  const Constants& c_ = form_.constants;
  const int64_t n_, m_;
  Kkt kkt_;
  Point trial_;
  double *x_, *y_, *rows_, *target_rows_, *row_terms_, *lengths_, *work_, *terms_;
  double *rest_, *flat_, *flat_y_;
  int32_t *states_, *next_;
  bool factored_ = false;  // whether `settle` has left the factor of the next round
  bool is_level_ = false;  // whether the objective has no slope along the flat part
};

}  // namespace jaxopt_suite::qp
