// The threshold that puts each row of a matrix on its simplex. A row is a SIMD lane.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

template <class T>
size_t simplices_scratch_bytes(int64_t columns) {
  return columns * (2 * sizeof(Lanes<T>) + sizeof(Vec<T>));
}

// Newton's method on a tile whose entries are measured from their rows' peaks.
template <class T, bool kFloors>
SIMD_INLINE void find_thresholds(const Lanes<T>* entries, const Lanes<T>* floors, int64_t columns,
                                 const Lanes<T>& totals, Lanes<T>& thresholds) {
  const Vec<T> none = {};
  Lanes<T> lowest, before;
  before.fill(-1);
  FOR_VECTORS(u) {
    lowest[u] = kFloors ? splat(-kInf<T>) : -totals[u];
    thresholds[u] = min(max(thresholds[u], lowest[u]), -totals[u] / T(columns));
  }
  for (int64_t step = 0; step < columns + 2; ++step) {
    Vec<T> sums[kTileVectors] = {};
    Vec<Bits<T>> counts[kTileVectors] = {};
    for (int64_t j = 0; j < columns; ++j) {
      FOR_VECTORS(u) {
        const Vec<T> entry = entries[j][u] - thresholds[u];
        const auto kept = entry > (kFloors ? floors[j][u] : none);
        sums[u] += (Vec<T>)((Vec<Bits<T>>)entry & kept), counts[u] -= kept;
      }
    }
    bool changed = false;
    FOR_VECTORS(u) {
      const Vec<T> count = __builtin_convertvector(counts[u], Vec<T>);
      const Vec<T> change = count > 0 ? (sums[u] - totals[u]) / count : none;
      // After one step they can only rise, and so rounding makes no cycle.
      thresholds[u] = max(lowest[u], thresholds[u] + (step ? max(none, change) : change));
      changed |= any_at_least<T>(max(count - before[u], before[u] - count), splat<T>(1));
      before[u] = count;
    }
    if (!changed) break;
  }
}

template <class T, bool kFloors>
void simplices_of(const SimplicesTask<T>& task, void* scratch) {
  const int64_t columns = task.columns;
  auto *entries = static_cast<Lanes<T>*>(scratch), *floors = entries + columns;
  auto* sums = reinterpret_cast<Vec<T>*>(floors + columns);
  const Vec<T> none = {};
  for (int64_t j = 0; j < columns; ++j) sums[j] = none;
  for (int64_t first = 0; first < task.rows; first += kTileLanes<T>) {
    const int count = min<int64_t>(kTileLanes<T>, task.rows - first);
    Lanes<T> peaks, totals, thresholds, places;
    transpose_tile(task.z + first * columns, columns, count, columns, entries);
    if (kFloors) transpose_tile(task.floors + first * columns, columns, count, columns, floors);
    transpose_tile(task.totals + first, 1, count, 1, &totals);
    transpose_tile(task.guesses + first, 1, count, 1, &thresholds);
    peaks.fill(-kInf<T>);
    for (int64_t j = 0; j < columns; ++j) {
      FOR_VECTORS(u) peaks[u] = max(entries[j][u] -= task.w[j], peaks[u]);
    }
    for (int64_t j = 0; j < columns; ++j) FOR_VECTORS(u) entries[j][u] -= peaks[u];
    find_thresholds<T, kFloors>(entries, floors, columns, totals, thresholds);
    for (int s = 0; s < count; ++s) {
      task.peaks[first + s] = peaks.lane(s), task.thresholds[first + s] = thresholds.lane(s);
    }
    // Lanes past the last row get a threshold that keeps nothing.
    for (int s = 0; s < kTileLanes<T>; ++s) places[s / kWidth<T>][s % kWidth<T>] = s;
    FOR_VECTORS(u) thresholds[u] = places[u] < T(count) ? thresholds[u] : splat(kInf<T>);
    const auto* next = reinterpret_cast<const char*>(task.z + (first + count) * columns);
    for (int64_t j = 0; j < columns; ++j) {
      // The processor does not foresee the transposition's strides.
      for (size_t at = 0; first + kTileLanes<T> < task.rows && at < sizeof(Lanes<T>); at += 64) {
        __builtin_prefetch(next + j * sizeof(Lanes<T>) + at);
      }
      Vec<T> sum = none;
      FOR_VECTORS(u) {
        const Vec<T> entry = entries[j][u] - thresholds[u];
        sum += entry > (kFloors ? floors[j][u] : none) ? entry : none;
      }
      sums[j] += sum;
    }
  }
  for (int64_t j = 0; j < columns; ++j) {
    task.sums[j] = 0;
    for (int w = 0; w < kWidth<T>; ++w) task.sums[j] += sums[j][w];
  }
}

template <class T>
void simplices(const SimplicesTask<T>& task, void* scratch) {
  (task.floors ? simplices_of<T, true> : simplices_of<T, false>)(task, scratch);
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
