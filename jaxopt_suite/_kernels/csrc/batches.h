// All the work of one call, and the tasks that the CPU's threads or a GPU's blocks cut
// from it.
#pragma once

#include "kernels.h"

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#else
#define DEVICE inline
#endif

namespace jaxopt_suite {

template <class T>
struct SplitBatch {
  SplitTask<T> whole;  // the first tour's arrays, and all scenarios
  int64_t tours;
  bool shared;  // whether all tours meet the same demands
  const T *capacity, *penalty;

  DEVICE SplitTask<T> task(int64_t t, int64_t first, int64_t count) const {
    const int64_t n = whole.n, row = t * whole.scenarios + first;
    SplitTask<T> task = whole;
    task.tour += t * n;
    task.cut_cost += t * (n + 1);
    task.earliest += t * n;
    if (task.time_used) task.time_used += t * n, task.time_left += t * n;
    if (task.stops) task.stops += t * n;
    task.capacity = capacity[t];
    task.penalty = penalty[t];
    task.scenarios = count;
    task.demands = static_cast<const T*>(whole.demands) + (shared ? first : row) * (n + 1);
    task.cost += row;
    if (task.marks) task.marks += row * n;
    return task;
  }
};

template <class T>
struct MinplusBatch {
  MinplusTask<T> whole;  // the first matrix
  int64_t matrices;
  bool shared;  // whether all matrices meet the same x

  DEVICE MinplusTask<T> task(int64_t m, int64_t row, int64_t rows, int64_t column,
                             int64_t columns) const {
    const int64_t depth = whole.depth, stride = whole.stride;
    const int64_t at = (m * whole.rows + row) * stride + column;
    return {rows,
            depth,
            columns,
            stride,
            whole.x + ((shared ? 0 : m * whole.rows) + row) * depth,
            whole.a + m * depth * stride + column,
            whole.out + at,
            whole.argmin ? whole.argmin + at : nullptr};
  }
};

template <class T>
struct InventoryBatch {
  InventoryTask<T> whole;

  DEVICE InventoryTask<T> task(int64_t first, int64_t count) const {
    InventoryTask<T> task = whole;
    task.scenarios = count;
    task.settings.data += first * task.settings.stride;
    task.demands.data += first * task.demands.stride;
    task.detours.data += first * task.detours.stride;
    task.slacks.data += first * task.slacks.stride;
    task.cost += first;
    if (task.option) task.option += first * task.days;
    return task;
  }
};

}  // namespace jaxopt_suite
