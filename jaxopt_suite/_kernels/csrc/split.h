// The split of one tour under many scenarios: tiles, the fleet limit, and the routes.
#pragma once

#include "split_sweep.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

// Scratch is a number of arrays of n + 1 Lanes: these, then the predecessors.
enum SplitArray { kLoad, kValue, kSuffix, kSuffixIndex, kOtherValue, kPredecessors };

template <class T>
size_t split_scratch_bytes(int64_t n, int64_t max_vehicles, bool marks) {
  const int64_t predecessors = marks ? max<int64_t>(max_vehicles, 1) : 1;
  return sizeof(Lanes<T>) * (n + 1) * (kPredecessors + predecessors);
}

template <class T>
class TileSolver {
 public:
  TileSolver(const SplitTask<T>& task, void* scratch, int64_t first, int count)
      : task_(task),
        n_(task.n),
        scratch_(static_cast<Lanes<T>*>(scratch)),
        first_(first),
        count_(count),
        // The transposed demands are dead before the first value is written.
        tile_(read_tile(task, first, count, array(kValue), array(kLoad))) {}

  void solve() {
    const bool limited = task_.max_vehicles > 0;
    Lanes<T>* value = array(kValue);
    value[0].fill(task_.cut_cost[0]);
    run_sweep(value, value, array(kPredecessors), 1, n_, limited || task_.marks);
    if (limited && exceeds_fleet(value[n_])) {
      write_results(solve_by_vehicle(), task_.max_vehicles);
    } else {
      write_results(value[n_], 1);
    }
  }

 private:
  Lanes<T>* array(int64_t which) const { return scratch_ + which * (n_ + 1); }
  bool hard() const { return task_.penalty == kInf<T>; }

  // Whether the routes are long enough, in every lane, for the sliding minimum.
  bool long_routes() const {
    constexpr T kCustomersPerRoute = 10;
    bool any_short = false;
    FOR_VECTORS(u) {
      any_short |= any_at_least<T>(tile_.load[n_][u] * kCustomersPerRoute,
                                   tile_.capacity[u] * T(n_));
    }
    return !any_short;
  }

  template <bool kHard, bool kTrack>
  void run_sweep(const Layer<T>& layer) const {
    const bool timed = task_.time_used || task_.stops;
    if (!timed && long_routes()) sweep<T, kHard, kTrack, true>(task_, tile_, layer);
    else sweep<T, kHard, kTrack, false>(task_, tile_, layer);
  }

  void run_sweep(const Lanes<T>* from, Lanes<T>* to, Lanes<T>* predecessor, int64_t first,
                 int64_t last, bool track) const {
    const Layer<T> layer{from, to, predecessor, first, last, array(kSuffix), array(kSuffixIndex)};
    if (hard()) track ? run_sweep<true, true>(layer) : run_sweep<true, false>(layer);
    else track ? run_sweep<false, true>(layer) : run_sweep<false, false>(layer);
  }

  // Whether some lane's best split with a free fleet has too many routes.
  bool exceeds_fleet(const Lanes<T>& cost) const {
    const Lanes<T>* predecessor = array(kPredecessors);
    for (int s = 0; s < count_; ++s) {
      if (tile_.verdict.lane(s) != 0 || !(cost.lane(s) < kInf<T>)) continue;
      int64_t routes = 0;
      for (int64_t i = n_; i > 0; i = int64_t(predecessor[i].lane(s))) ++routes;
      if (routes > task_.max_vehicles) return true;
    }
    return false;
  }

  // Whether in some lane `routes` vehicles have room for customers p+1..i.
  bool could_carry(int64_t routes, int64_t p, int64_t i) const {
    bool some = !hard();
    FOR_VECTORS(u) {
      some |= any_at_least<T>(tile_.capacity[u] * T(routes),
                              tile_.load[i][u] - tile_.load[p][u]);
    }
    return some;
  }

  // Layer k holds the best values with at most k routes. Its sweep covers only the
  // positions that k vehicles can reach and that the others can finish from.
  const Lanes<T>& solve_by_vehicle() const {
    const int64_t fleet = task_.max_vehicles;
    Lanes<T>*from = array(kValue), *to = array(kOtherValue);
    to[0] = from[0];
    for (int64_t i = 1; i <= n_; ++i) from[i].fill(kInf<T>), to[i].fill(kInf<T>);
    int64_t first = 1, last = 0;
    for (int64_t k = 1; k <= fleet; ++k) {
      while (first < n_ && !could_carry(fleet - k, first, n_)) ++first;
      while (last < n_ && could_carry(k, 0, last + 1)) ++last;
      // What is left of layer k - 2 below `first` cannot lead to the end either.
      const bool track = task_.marks != nullptr;
      run_sweep(from, to, array(kPredecessors + (track ? k - 1 : 0)), first, last, track);
      Lanes<T>* done = to;
      to = from;
      from = done;
    }
    return from[n_];
  }

  void write_results(const Lanes<T>& value, int64_t layers) const {
    Lanes<T> cost;
    FOR_VECTORS(u) cost[u] = tile_.verdict[u] == 0 ? value[u] : tile_.verdict[u];
    __builtin_memcpy(task_.cost + first_, &cost, count_ * sizeof(T));
    if (!task_.marks) return;
    uint8_t* marks = task_.marks + first_ * n_;
    __builtin_memset(marks, 0, count_ * n_);

    // All lanes step back together, so that their chains of loads overlap.
    int64_t end[kTileLanes<T>];
    for (int s = 0; s < count_; ++s) end[s] = cost.lane(s) < kInf<T> ? n_ : 0;
    bool unfinished = true;
    for (int64_t k = layers - 1; unfinished; k = max<int64_t>(k - 1, 0)) {
      const Lanes<T>* predecessor = array(kPredecessors + k);
      unfinished = false;
      for (int s = 0; s < count_; ++s) {
        const int64_t i = end[s];
        if (i == 0) continue;
        const int64_t p = end[s] = int64_t(predecessor[i].lane(s));
        uint8_t* route = marks + s * n_ + p;
        if (!hard() && tile_.load[i].lane(s) - tile_.load[p].lane(s) > tile_.capacity.lane(s)) {
          __builtin_memset(route, kOverloaded, i - p);
        }
        *route |= kRouteStart;
        unfinished |= p > 0;
      }
    }
  }

  const SplitTask<T>& task_;
  const int64_t n_;
  Lanes<T>* const scratch_;
  const int64_t first_;
  const int count_;
  const Tile<T> tile_;
};

template <class T>
void split(const SplitTask<T>& task, void* scratch) {
  for (int64_t first = 0; first < task.scenarios; first += kTileLanes<T>) {
    const int count = min<int64_t>(kTileLanes<T>, task.scenarios - first);
    TileSolver<T>(task, scratch, first, count).solve();
  }
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
