// The inventory reinsertion on a GPU, a thread for each scenario. ../inventory.h has the
// recursion.
#pragma once

#include "block.h"

namespace jaxopt_suite::cuda {

template <class T, class Index>
struct ScenarioInventory {
  Index days, options;
  const T *settings, *demand, *detour, *slack;
  Lane<T> value, stock;        // by state
  int32_t *previous, *option;  // of the best visit on each day

  DEVICE bool valid() const {
    bool sound = settings[kInitialLevel] >= 0;
    for (Index t = 0; t < days; ++t) sound &= demand[t] >= 0 && demand[t] < kInf<T>;
    for (Index j = 0; j < days * options; ++j) {
      sound &= detour[j] == kInf<T> || (detour[j] > -kInf<T> && slack[j] >= 0);
    }
    return sound;
  }

  DEVICE void advance(Index t, bool track) const {
    const T top = settings[kMaxLevel], penalty = settings[kPenalty], today = demand[t];
    const T holding = settings[kHolding], stockout = settings[kStockout];
    const T saving = settings[kSupplierHolding] * T(days - t);
    const T wanted = t == 0 ? settings[kFirstOption] : T(kAnyOption);
    const auto consume = [&](Index k, T so_far, T level) {
      const T left = level - today;
      value[k] = so_far + greater(holding * left, stockout * -left);
      stock[k] = greater(left, T(0));
    };
    T best = kInf<T>;
    Index best_state = 0, best_option = 0;
    for (Index k = 0; k <= t; ++k) {
      const T so_far = value[k], level = stock[k], quantity = top - level;
      T cheapest = kInf<T>;
      Index chosen = 0;
      for (Index r = 0; r < options; ++r) {
        if (wanted != T(kAnyOption) && wanted != T(r)) continue;
        const Index j = t * options + r;
        const T cost = detour[j] + greater(penalty * (quantity - slack[j]), T(0));
        if (cost < cheapest) cheapest = cost, chosen = r;
      }
      const T candidate = so_far + (cheapest - saving * quantity);
      if (candidate < best) best = candidate, best_state = k, best_option = chosen;
      consume(k, wanted >= 0 ? T(kInf<T>) : so_far, level);
    }
    consume(t + 1, best, top);
    if (track) previous[t] = best_state, option[t] = best_option;
  }

  // If `track`, leaves each day's option, or -1, in `option`.
  DEVICE T solve(bool track) const {
    value[0] = 0;
    stock[0] = settings[kInitialLevel];
    for (Index t = 0; t < days; ++t) advance(t, track);
    Index last = 0;
    for (Index k = 1; k <= days; ++k) last = value[k] < value[last] ? k : last;
    const T cost = valid() ? value[last] : T(kNan<T>);
    for (Index t = days - 1; track && t >= 0; --t) {
      if (last == t + 1 && cost < kInf<T>) last = previous[t];
      else option[t] = -1;
    }
    return cost;
  }
};

template <class T, bool kOnChip>
struct InventoryKernel : ByScenario<kOnChip> {
  using Index = typename ByScenario<kOnChip>::Index;
  template <class X>
  using Array = typename ByScenario<kOnChip>::template Array<X>;

  InventoryBatch<T> batch;
  Array<T> settings, demands, detours, slacks, value, stock;
  Array<int32_t> previous, option;

  // _inventory.py has a bound on the sum.
  explicit InventoryKernel(const InventoryBatch<T>& given) : batch(given) {
    const InventoryTask<T>& whole = batch.whole;
    const auto entries = [](const Rows<T>& rows, int64_t columns) {
      return rows.stride ? (columns + 1) * kLanes : columns;
    };
    const int64_t days = whole.days, choices = days * whole.options, states = (days + 1) * kLanes;
    this->reserve(settings, entries(whole.settings, kSettings));
    this->reserve(demands, entries(whole.demands, days));
    this->reserve(detours, entries(whole.detours, choices));
    this->reserve(slacks, entries(whole.slacks, choices));
    this->reserve(value, states), this->reserve(stock, states);
    this->reserve(previous, whole.option ? states : 0), this->reserve(option, whole.option ? states : 0);
  }

  DEVICE int64_t items() const { return (batch.whole.scenarios + kLanes - 1) / kLanes; }

  template <class Block>
  DEVICE void run(const Block& block, char* shared, int64_t item) const {
    const int count = lesser<int64_t>(kLanes, batch.whole.scenarios - item * kLanes);
    const InventoryTask<T> task = batch.task(item * kLanes, count);
    const Index days = task.days, options = task.options;
    char* const memory = this->memory(block, shared);
    block.each([&](int thread) {
      // A block reads once what all scenarios share.
      const auto read = [&](const Rows<T>& rows, Index columns, Array<T> array) {
        read_rows(block, thread, rows.data, rows.stride ? count : item < block.count, columns,
                  array.in(memory));
      };
      read(task.settings, kSettings, settings), read(task.demands, days, demands);
      read(task.detours, days * options, detours), read(task.slacks, days * options, slacks);
    });
    block.each([&](int thread) {
      if (thread >= count) return;
      const auto own = [&](const Rows<T>& rows, Array<T> array) {
        return array.in(memory) + (rows.stride ? thread * odd(Index(rows.stride)) : 0);
      };
      const Index row = task.option ? thread * odd(days) : 0;
      const ScenarioInventory<T, Index> scenario{
          days, options, own(task.settings, settings), own(task.demands, demands),
          own(task.detours, detours), own(task.slacks, slacks), {value.in(memory) + thread},
          {stock.in(memory) + thread}, previous.in(memory) + row, option.in(memory) + row};
      block.store(task.cost + thread, scenario.solve(task.option != nullptr));
    });
    if (!task.option) return;
    block.each([&](int thread) { write_rows(block, thread, option.in(memory), count, days, task.option); });
  }
};

}  // namespace jaxopt_suite::cuda
