// The inventory reinsertion on a GPU, a thread for each scenario. ../inventory.h has the
// recursion.
#pragma once

#include "block.h"

namespace jaxopt_suite::cuda {

template <class T>
struct ScenarioInventory {
  int64_t days, options;
  Strided<const T> settings, demand, detour, slack;
  Strided<T> value, stock;      // by state
  Strided<T> previous, option;  // of the best visit on each day

  DEVICE bool valid() const {
    bool sound = settings[kInitialLevel] >= 0;
    for (int64_t t = 0; t < days; ++t) sound &= demand[t] >= 0 && demand[t] < kInf<T>;
    for (int64_t j = 0; j < days * options; ++j) {
      sound &= detour[j] == kInf<T> || (detour[j] > -kInf<T> && slack[j] >= 0);
    }
    return sound;
  }

  DEVICE void advance(int64_t t, bool track) const {
    const T top = settings[kMaxLevel], penalty = settings[kPenalty], today = demand[t];
    const T holding = settings[kHolding], stockout = settings[kStockout];
    const T saving = settings[kSupplierHolding] * T(days - t);
    const T wanted = t == 0 ? settings[kFirstOption] : T(kAnyOption);
    const auto consume = [&](int64_t k, T so_far, T level) {
      const T left = level - today;
      value[k] = so_far + greater(holding * left, stockout * -left);
      stock[k] = greater(left, T(0));
    };
    T best = kInf<T>;
    int64_t best_state = 0, best_option = 0;
    for (int64_t k = 0; k <= t; ++k) {
      const T so_far = value[k], level = stock[k], quantity = top - level;
      T cheapest = kInf<T>;
      int64_t chosen = 0;
      for (int64_t r = 0; r < options; ++r) {
        if (wanted != T(kAnyOption) && wanted != T(r)) continue;
        const int64_t j = t * options + r;
        const T cost = detour[j] + greater(penalty * (quantity - slack[j]), T(0));
        if (cost < cheapest) cheapest = cost, chosen = r;
      }
      const T candidate = so_far + (cheapest - saving * quantity);
      if (candidate < best) best = candidate, best_state = k, best_option = chosen;
      consume(k, wanted >= 0 ? T(kInf<T>) : so_far, level);
    }
    consume(t + 1, best, top);
    if (track) previous[t] = T(best_state), option[t] = T(best_option);
  }

  // If `track`, leaves each day's option, or -1, in `option`.
  DEVICE T solve(bool track) const {
    value[0] = 0;
    stock[0] = settings[kInitialLevel];
    for (int64_t t = 0; t < days; ++t) advance(t, track);
    int64_t last = 0;
    for (int64_t k = 1; k <= days; ++k) last = value[k] < value[last] ? k : last;
    const T cost = valid() ? value[last] : T(kNan<T>);
    for (int64_t t = days - 1; track && t >= 0; --t) {
      if (last == t + 1 && cost < kInf<T>) last = int64_t(previous[t]);
      else option[t] = -1;
    }
    return cost;
  }
};

template <class T>
struct InventoryKernel {
  static constexpr int kThreads = kLanes;
  using Shared = Stage<T>;

  InventoryBatch<T> batch;
  T* scratch;  // [blocks, scratch_entries(), kLanes]

  DEVICE int64_t items() const { return (batch.whole.scenarios + kLanes - 1) / kLanes; }
  DEVICE int64_t scratch_entries() const {
    const int64_t days = batch.whole.days;
    return kSettings + days + 2 * days * batch.whole.options + 4 * (days + 1);
  }

  template <class Block>
  DEVICE void run(const Block& block, Shared& stage, int64_t item) const {
    const int count = lesser<int64_t>(kLanes, batch.whole.scenarios - item * kLanes);
    const InventoryTask<T> task = batch.task(item * kLanes, count);
    const int64_t days = task.days, states = (days + 1) * kLanes;
    T* const state = scratch + block.index * scratch_entries() * kLanes;
    T* unused = state + 4 * states;
    // What all scenarios share is read where it lies, one address for the whole warp.
    const auto fetch = [&](const Rows<T>& rows, int64_t columns) {
      if (rows.stride == 0) return Strided<const T>{rows.data, 1};
      read_rows(block, stage, rows.data, rows.stride, count, columns, unused);
      unused += columns * kLanes;
      return Strided<const T>{unused - columns * kLanes};
    };
    const auto settings = fetch(task.settings, kSettings);
    const auto demands = fetch(task.demands, days);
    const auto detours = fetch(task.detours, days * task.options);
    const auto slacks = fetch(task.slacks, days * task.options);
    block.each([&](int thread) {
      if (thread >= count) return;
      const auto input = [&](Strided<const T> all) {
        return all.stride == 1 ? all : Strided<const T>{all.data + thread};
      };
      const auto own = [&](int which) { return Strided<T>{state + which * states + thread}; };
      const ScenarioInventory<T> scenario{days,           task.options,  input(settings),
                                          input(demands), input(detours), input(slacks),
                                          own(0),         own(1),        own(2),
                                          own(3)};
      task.cost[thread] = scenario.solve(task.option != nullptr);
    });
    if (task.option) write_rows(block, stage, state + 3 * states, count, days, task.option);
  }
};

}  // namespace jaxopt_suite::cuda
