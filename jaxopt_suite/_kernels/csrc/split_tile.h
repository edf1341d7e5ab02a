// Reads a tile of scenarios, one a SIMD lane, into cumulative loads along the tour.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

// Loads are whole numbers of a unit that each scenario chooses for itself, so their
// sums and differences are exact: `grid_scale` in _split_plan.py has the rule.
// A scenario that needs no solving has NaN loads, which hold back no pointer.
template <class T>
struct Tile {
  const Lanes<T>* load;  // [n + 1]: of the first i customers of the tour
  Lanes<T> capacity;     // in units
  Lanes<T> penalty;      // for a unit
  Lanes<T> verdict;      // 0 to solve; else the cost, NaN or +inf
  const char* next;      // the next tile's demands, or `load` if it is not whole

  // Called for i = 1..n during the sweep, which hides the wait for memory.
  SIMD_INLINE void prefetch_next(int64_t i) const {
    SIMD_UNROLL
    for (size_t byte = 0; byte < sizeof(Lanes<T>); byte += 64) {
      __builtin_prefetch(next + i * sizeof(Lanes<T>) + byte, 0, 2);
    }
  }
};

template <class T>
SIMD_INLINE Vec<T> grid_scale(Vec<T> total) {
  constexpr T whole = 1 / std::numeric_limits<T>::epsilon();
  const Vec<T> padded = max(total * T(1 + 1.0 / 1024), splat(T(0x1p-100)));
  using Raw = Vec<Bits<T>>;
  const auto power_of_two = (Vec<T>)((Raw)padded & (Raw)splat(kInf<T>));
  return whole / power_of_two;
}

template <class T>
Tile<T> read_tile(const SplitTask<T>& task, int64_t first, int count, Lanes<T>* by_node,
                  Lanes<T>* load) {
  const int64_t n = task.n;
  const T* rows = static_cast<const T*>(task.demands) + first * (n + 1);
  transpose_tile(rows + 1, n + 1, count, n, by_node + 1);
  if constexpr (sizeof(T) == 4) {
    for (int64_t j = 1; task.integer_demands && j <= n; ++j) {
      FOR_VECTORS(u) {
        by_node[j][u] = __builtin_convertvector((Vec<int32_t>)by_node[j][u], Vec<T>);
      }
    }
  }

  Lanes<T> total{}, least{}, most{};
  for (int64_t j = 1; j <= n; ++j) {
    FOR_VECTORS(u) {
      total[u] += by_node[j][u];
      least[u] = min(by_node[j][u], least[u]);
      most[u] = max(by_node[j][u], most[u]);
    }
  }

  Tile<T> tile;
  tile.load = load;
  const bool more = first + 2 * kTileLanes<T> <= task.scenarios;
  tile.next = more ? reinterpret_cast<const char*>(rows + kTileLanes<T> * (n + 1))
                   : reinterpret_cast<const char*>(load);
  Lanes<T> scale;
  const T largest_allowed = task.penalty == kInf<T> ? task.capacity : kInf<T>;
  FOR_VECTORS(u) {
    const auto invalid = (least[u] < 0) | (total[u] != total[u]);
    const auto infeasible = (most[u] > largest_allowed) | (total[u] > kLargest<T> / 2);
    tile.verdict[u] = invalid ? splat(kNan<T>) : infeasible ? splat(kInf<T>) : Vec<T>{};
    scale[u] = tile.verdict[u] == 0 ? grid_scale<T>(total[u]) : splat(kNan<T>);
    const Vec<T> capacity = min(splat(kLargest<T>), task.capacity * scale[u]);
    const Vec<T> below = floor<T>(capacity);
    tile.capacity[u] = below < capacity ? below + 1 : below;
    tile.penalty[u] = min(splat(kLargest<T>), task.penalty / scale[u]);
  }

  Lanes<T> sum;
  FOR_VECTORS(u) load[0][u] = sum[u] = scale[u] * 0;
  for (int64_t i = 0; i < n; ++i) {
    const Lanes<T>& demand = by_node[task.tour[i]];
    FOR_VECTORS(u) load[i + 1][u] = sum[u] += floor<T>(demand[u] * scale[u]);
  }
  return tile;
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
