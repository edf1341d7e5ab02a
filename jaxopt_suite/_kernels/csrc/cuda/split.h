// The split on a GPU, a thread for each scenario. ../split_sweep.h has the recursion.
#pragma once

#include "block.h"

namespace jaxopt_suite::cuda {

// The rule is in _split_plan.py.
template <class T>
DEVICE T grid_scale(T total) {
  int exponent;
  std::frexp(greater(total * T(1 + 1.0 / 1024), T(0x1p-100)), &exponent);
  return std::ldexp(T(1), std::numeric_limits<T>::digits - exponent);
}

// Scratch is a number of arrays of n + 1 entries: these, then the predecessors.
enum SplitArray { kLoad, kValue, kOtherValue, kPredecessors };

// One scenario. Its demands come in the array kValue, and its marks leave in it.
template <class T>
class ScenarioSplit {
 public:
  DEVICE ScenarioSplit(const SplitTask<T>& task, T* scratch)
      : task_(task), n_(task.n), scratch_(scratch), hard_(task.penalty == kInf<T>) {}

  DEVICE T solve() {
    const int64_t layers = greater<int64_t>(task_.max_vehicles, 1);
    T cost = read_loads();
    if (cost == 0) {
      Strided<T> from = array(kValue), to = array(task_.max_vehicles ? kOtherValue : kValue);
      from[0] = to[0] = task_.cut_cost[0];
      for (int64_t i = 1; task_.max_vehicles && i <= n_; ++i) from[i] = kInf<T>;
      for (int64_t k = 0; k < layers; ++k) {
        sweep(from, to, k);
        const Strided<T> done = to;
        to = from;
        from = done;
      }
      cost = from[n_];
    }
    if (task_.marks) trace_back(cost < kInf<T> ? n_ : 0, layers);
    return cost;
  }

 private:
  DEVICE Strided<T> array(int64_t which) const { return {scratch_ + which * (n_ + 1) * kLanes}; }

  // Returns 0 if the scenario is to be solved, and else its cost.
  DEVICE T read_loads() {
    const Strided<T> demand = array(kValue), load = array(kLoad);
    T total = 0, most = 0;
    for (int64_t j = 1; j <= n_; ++j) {
      if (!(demand[j] >= 0)) return kNan<T>;
      total += demand[j];
      most = greater(demand[j], most);
    }
    if ((hard_ && most > task_.capacity) || total > kLargest<T> / 2) return kInf<T>;
    const T scale = grid_scale(total);
    capacity_ = std::ceil(lesser<T>(task_.capacity * scale, kLargest<T>));
    penalty_ = lesser<T>(task_.penalty / scale, kLargest<T>);
    T sum = load[0] = 0;
    for (int64_t i = 0; i < n_; ++i) {
      // The handler cannot check indices that lie on the device.
      const int32_t node = task_.tour[i], earliest = task_.earliest[i];
      if (node < 1 || node > n_ || earliest < 0 || earliest > i) return kNan<T>;
      load[i + 1] = sum += std::floor(demand[node] * scale);
    }
    return 0;
  }

  DEVICE T priced(T value, T excess) const {
    return excess > 0 ? (hard_ ? T(kInf<T>) : value + penalty_ * excess) : value;
  }

  DEVICE void sweep(Strided<T> from, Strided<T> to, int64_t layer) const {
    const Strided<T> load = array(kLoad);
    const bool timed = task_.time_used != nullptr;
    int64_t lo = 0, overloaded = 0;
    T overloaded_value = kInf<T>, overloaded_load = 0;
    for (int64_t i = 1; i <= n_; ++i) {
      const T threshold = load[i] - capacity_;
      const int64_t barrier = task_.earliest[i - 1];
      lo = greater(lo, barrier);
      if (overloaded < barrier) overloaded_value = kInf<T>;
      T best = priced(overloaded_value, threshold - overloaded_load);
      for (; (hard_ || !timed) && lo < i - 1 && load[lo] < threshold; ++lo) {
        const T candidate = priced(from[lo], threshold - load[lo]);
        if (candidate < best) {
          best = candidate;
          overloaded = lo, overloaded_value = from[lo], overloaded_load = load[lo];
        }
      }
      int64_t predecessor = overloaded;
      for (int64_t p = lo; p < i; ++p) {
        if (timed && task_.time_used[p] > task_.time_left[i - 1]) continue;
        const T candidate = priced(from[p], threshold - load[p]);
        if (candidate < best) best = candidate, predecessor = p;
      }
      to[i] = best + task_.cut_cost[i];
      if (task_.marks) array(kPredecessors + layer)[i] = T(predecessor);
    }
  }

  DEVICE void trace_back(int64_t end, int64_t layers) const {
    const Strided<T> load = array(kLoad), marks = array(kValue);
    for (int64_t i = end; i < n_; ++i) marks[i] = 0;
    for (int64_t k = layers - 1; end > 0; k = greater<int64_t>(k - 1, 0)) {
      const int64_t start = int64_t(array(kPredecessors + k)[end]);
      const int mark = load[end] - load[start] > capacity_ ? int(kOverloaded) : 0;
      for (int64_t i = start; i < end; ++i) marks[i] = T(i == start ? mark | kRouteStart : mark);
      end = start;
    }
  }

  const SplitTask<T>& task_;
  const int64_t n_;
  T* const scratch_;
  const bool hard_;
  T capacity_ = 0, penalty_ = 0;  // on the scenario's grid
};

template <class T>
struct SplitKernel {
  static constexpr int kThreads = kLanes;
  using Shared = Stage<T>;

  SplitBatch<T> batch;
  T* scratch;  // [blocks, scratch_entries(), kLanes]

  DEVICE int64_t tiles() const { return (batch.whole.scenarios + kLanes - 1) / kLanes; }
  DEVICE int64_t items() const { return batch.tours * tiles(); }
  DEVICE int64_t scratch_entries() const {
    const int64_t layers = batch.whole.marks ? greater<int64_t>(batch.whole.max_vehicles, 1) : 0;
    return (batch.whole.n + 1) * (kPredecessors + layers);
  }

  template <class Block>
  DEVICE void run(const Block& block, Shared& stage, int64_t item) const {
    const int64_t first = item % tiles() * kLanes, n = batch.whole.n;
    const int count = lesser<int64_t>(kLanes, batch.whole.scenarios - first);
    const SplitTask<T> task = batch.task(item / tiles(), first, count);
    T* own = scratch + block.index * scratch_entries() * kLanes;
    T* values = own + kValue * (n + 1) * kLanes;
    if (task.integer_demands) {
      read_rows(block, stage, static_cast<const int32_t*>(task.demands), n + 1, count, n + 1,
                values);
    } else {
      read_rows(block, stage, static_cast<const T*>(task.demands), n + 1, count, n + 1, values);
    }
    block.each([&](int thread) {
      if (thread < count) task.cost[thread] = ScenarioSplit<T>(task, own + thread).solve();
    });
    if (task.marks) write_rows(block, stage, values, count, n, task.marks);
  }
};

}  // namespace jaxopt_suite::cuda
