// The split on a GPU, a thread for each scenario. ../split_sweep.h has the recursion.
#pragma once

#include "../schedule.h"
#include "block.h"

namespace jaxopt_suite::cuda {

// The rule is in _split_plan.py.
template <class T>
DEVICE T grid_scale(T total) {
  int exponent;
  std::frexp(greater(total * T(1 + 1.0 / 1024), T(0x1p-100)), &exponent);
  return std::ldexp(T(1), std::numeric_limits<T>::digits - exponent);
}

// One scenario, on arrays of its block.
template <class T, class Index, class Predecessor>
struct ScenarioSplit {
  SplitTask<T> task;  // its plan is the block's copy, but for the stops
  Lane<T> load, value, other_value;
  Lane<Predecessor> predecessors;  // [layers, n + 1]

  // What a thread keeps between the phases. The first two are on the scenario's grid.
  struct State {
    T capacity, penalty, cost;
  };

  // The cost is 0 if the scenario is to be solved.
  DEVICE State read_loads(const T* demand) const {
    const Index n = task.n;
    T total = 0, most = 0;
    bool valid = true;
    for (Index j = 1; j <= n; ++j) {
      valid &= demand[j] >= 0, total += demand[j], most = greater(demand[j], most);
    }
    if (!valid) return {0, 0, kNan<T>};
    if ((hard() && most > task.capacity) || total > kLargest<T> / 2) return {0, 0, kInf<T>};
    const T scale = grid_scale(total);
    T sum = load[0] = 0;
    for (Index i = 0; i < n; ++i) {
      // The handler cannot check indices that lie on the device.
      const int32_t node = task.tour[i], earliest = task.earliest[i];
      if (node < 1 || node > n || earliest < 0 || earliest > i) return {0, 0, kNan<T>};
      load[i + 1] = sum += std::floor(demand[node] * scale);
    }
    return {std::ceil(lesser<T>(task.capacity * scale, kLargest<T>)),
            lesser<T>(task.penalty / scale, kLargest<T>), 0};
  }

  DEVICE T solve(const State& state) const {
    const Index n = task.n;
    Lane<T> from = value, to = task.max_vehicles ? other_value : value;
    from[0] = to[0] = task.cut_cost[0];
    for (Index i = 1; task.max_vehicles && i <= n; ++i) from[i] = kInf<T>;
    for (Index k = 0; k < layers(); ++k) {
      sweep(state, from, to, k);
      const Lane<T> done = to;
      to = from;
      from = done;
    }
    return from[n];
  }

  DEVICE void trace_back(const State& state, uint8_t* marks) const {
    const Index n = task.n;
    Index end = state.cost < kInf<T> ? n : 0;
    for (Index i = end; i < n; ++i) marks[i] = 0;
    for (Index k = layers() - 1; end > 0; k = greater<Index>(k - 1, 0)) {
      const Index start = predecessors[k * (n + 1) + end];
      const int mark = load[end] - load[start] > state.capacity ? int(kOverloaded) : 0;
      for (Index i = start; i < end; ++i) marks[i] = i == start ? mark | kRouteStart : mark;
      end = start;
    }
  }

  DEVICE bool hard() const { return task.penalty == kInf<T>; }
  DEVICE Index layers() const { return greater<Index>(task.max_vehicles, 1); }

  DEVICE void sweep(const State& state, Lane<T> from, Lane<T> to, Index layer) const {
    const auto priced = [&](T so_far, T excess) {
      return excess > 0 ? (hard() ? T(kInf<T>) : so_far + state.penalty * excess) : so_far;
    };
    const bool timed = task.time_used || task.stops;
    const Index n = task.n;
    Index lo = 0, overloaded = 0;
    T overloaded_value = kInf<T>, overloaded_load = 0;
    for (Index i = 1; i <= n; ++i) {
      const T threshold = load[i] - state.capacity;
      const Index barrier = task.earliest[i - 1];
      lo = greater(lo, barrier);
      if (overloaded < barrier) overloaded_value = kInf<T>;
      T best = priced(overloaded_value, threshold - overloaded_load);
      for (; (hard() || !timed) && lo < i - 1 && load[lo] < threshold; ++lo) {
        const T candidate = priced(from[lo], threshold - load[lo]);
        if (candidate < best) {
          best = candidate;
          overloaded = lo, overloaded_value = from[lo], overloaded_load = load[lo];
        }
      }
      Index predecessor = overloaded;
      if (task.stops) {
        Schedule<T> route(task.stops[i - 1]);
        for (Index p = i - 1; p >= lo && route.prepend(task.stops[p], p == i - 1); --p) {
          if (!route.can_start(task.stops[p])) continue;
          if (task.time_used && task.time_used[p] > task.time_left[i - 1]) continue;
          const T candidate = priced(from[p], threshold - load[p]);
          if (candidate <= best) best = candidate, predecessor = p;
        }
      } else {
        for (Index p = lo; p < i; ++p) {
          if (timed && task.time_used[p] > task.time_left[i - 1]) continue;
          const T candidate = priced(from[p], threshold - load[p]);
          if (candidate < best) best = candidate, predecessor = p;
        }
      }
      to[i] = best + task.cut_cost[i];
      if (task.marks) predecessors[layer * (n + 1) + i] = Predecessor(predecessor);
    }
  }
};

template <class T, bool kOnChip>
struct SplitKernel : ByScenario<kOnChip> {
  using Index = typename ByScenario<kOnChip>::Index;
  using Predecessor = std::conditional_t<kOnChip, uint16_t, int32_t>;
  using Scenario = ScenarioSplit<T, Index, Predecessor>;
  template <class X>
  using Array = typename ByScenario<kOnChip>::template Array<X>;

  SplitBatch<T> batch;
  Array<int32_t> tour, earliest;
  Array<T> cut_cost, time_used, time_left, load, other_value;
  Array<T> value;  // holds the rows of demands before, and those of marks after
  Array<Predecessor> predecessors;

  // _split.py has a bound on the sum.
  explicit SplitKernel(const SplitBatch<T>& given) : batch(given) {
    const SplitTask<T>& whole = batch.whole;
    const int64_t n = whole.n, times = whole.time_used ? n : 0, entries = (n + 1) * kLanes;
    this->reserve(tour, n), this->reserve(earliest, n), this->reserve(cut_cost, n + 1);
    this->reserve(time_used, times), this->reserve(time_left, times);
    this->reserve(load, entries), this->reserve(value, entries + kLanes);
    this->reserve(other_value, whole.max_vehicles ? entries : 0);
    this->reserve(predecessors, whole.marks ? entries * (whole.max_vehicles ? whole.max_vehicles : 1) : 0);
  }

  DEVICE int64_t tiles() const { return (batch.whole.scenarios + kLanes - 1) / kLanes; }
  DEVICE int64_t items() const { return batch.tours * tiles(); }

  template <class Block>
  DEVICE void run(const Block& block, char* shared, int64_t item) const {
    const int64_t first = item % tiles() * kLanes;
    const int count = lesser<int64_t>(kLanes, batch.whole.scenarios - first);
    const SplitTask<T> given = batch.task(item / tiles(), first, count);
    const Index n = given.n;
    char* const memory = this->memory(block, shared);
    const bool new_tour = item < block.count || (item - block.count) / tiles() != item / tiles();
    block.each([&](int thread) {
      const auto read = [&](const auto* from, int rows, Index columns, auto array) {
        read_rows(block, thread, from, rows, columns, array.in(memory));
      };
      if (given.integer_demands) read(static_cast<const int32_t*>(given.demands), count, n + 1, value);
      else read(static_cast<const T*>(given.demands), count, n + 1, value);
      if (!new_tour) return;
      read(given.tour, 1, n, tour), read(given.earliest, 1, n, earliest);
      read(given.cut_cost, 1, n + 1, cut_cost);
      if (given.time_used) read(given.time_used, 1, n, time_used), read(given.time_left, 1, n, time_left);
    });

    SplitTask<T> task = given;
    task.tour = tour.in(memory), task.earliest = earliest.in(memory), task.cut_cost = cut_cost.in(memory);
    if (given.time_used) task.time_used = time_used.in(memory), task.time_left = time_left.in(memory);
    const auto scenario = [&](int thread) {
      return Scenario{task, {load.in(memory) + thread}, {value.in(memory) + thread},
                      {other_value.in(memory) + thread}, {predecessors.in(memory) + thread}};
    };
    typename Block::template Own<typename Scenario::State> states;
    block.each([&](int thread) {
      if (thread < count) states[thread] = scenario(thread).read_loads(value.in(memory) + thread * odd(n + 1));
    });
    block.each([&](int thread) {
      if (thread >= count) return;
      if (states[thread].cost == 0) states[thread].cost = scenario(thread).solve(states[thread]);
      block.store(given.cost + thread, states[thread].cost);
    });
    if (!given.marks) return;
    uint8_t* const marks = reinterpret_cast<uint8_t*>(value.in(memory));
    block.each([&](int thread) {
      if (thread < count) scenario(thread).trace_back(states[thread], marks + thread * odd(n));
    });
    block.each([&](int thread) { write_rows(block, thread, marks, count, n, given.marks); });
  }
};

}  // namespace jaxopt_suite::cuda
