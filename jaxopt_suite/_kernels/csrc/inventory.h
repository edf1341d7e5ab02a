// One customer's deliveries under the order-up-to policy, one scenario a SIMD lane.
//
// State k is the last visit so far: 0 for none, or t + 1 for day t. It fixes the stock,
// so each day adds one state. Ties go to the lowest state, then to the lowest option.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

template <class T>
size_t inventory_scratch_bytes(int64_t days, int64_t options) {
  return sizeof(Lanes<T>) * (kSettings + days + 2 * days * options + 4 * (days + 1));
}

template <class T, bool kTrack>
class InventorySolver {
 public:
  InventorySolver(const InventoryTask<T>& task, void* scratch)
      : task_(task),
        days_(task.days),
        options_(task.options),
        settings_(static_cast<Lanes<T>*>(scratch)),
        demand_(settings_ + kSettings),
        detour_(demand_ + days_),
        slack_(detour_ + days_ * options_),
        value_(slack_ + days_ * options_),
        stock_(value_ + days_ + 1),
        previous_(stock_ + days_ + 1),
        option_(previous_ + days_ + 1) {}

  void solve() {
    for (int64_t first = 0; first < task_.scenarios; first += kTileLanes<T>) {
      const int count = min<int64_t>(kTileLanes<T>, task_.scenarios - first);
      const Lanes<T> taint = read(first, count);
      value_[0].fill(0);
      stock_[0] = settings_[kInitialLevel];
      if (days_ > 0) advance<true>(0);
      for (int64_t t = 1; t < days_; ++t) advance<false>(t);
      write(first, count, taint);
    }
  }

 private:
  // Returns 0 for the lanes whose input is valid, and NaN for the others.
  Lanes<T> read(int64_t first, int count) {
    const auto fetch = [&](const Rows<T>& rows, int64_t columns, Lanes<T>* out) {
      if (rows.stride > 0) {
        transpose_tile(rows.data + first * rows.stride, rows.stride, count, columns, out);
      } else if (first == 0) {
        for (int64_t j = 0; j < columns; ++j) out[j].fill(rows.data[j]);
      }
    };
    fetch(task_.settings, kSettings, settings_);
    fetch(task_.demands, days_, demand_);
    fetch(task_.detours, days_ * options_, detour_);
    fetch(task_.slacks, days_ * options_, slack_);

    const Vec<T> nan = splat(kNan<T>);
    if (first == 0 || task_.detours.stride > 0 || task_.slacks.stride > 0) {
      option_taint_.fill(0);
      for (int64_t j = 0; j < days_ * options_; ++j) {
        FOR_VECTORS(u) {
          const Vec<T> detour = detour_[j][u];
          const auto sound = (detour == kInf<T>) | ((detour > -kInf<T>) & (slack_[j][u] >= 0));
          option_taint_[u] = sound ? option_taint_[u] : nan;
        }
      }
    }
    Lanes<T> taint;
    FOR_VECTORS(u) taint[u] = option_taint_[u] + settings_[kInitialLevel][u] * 0;
    for (int64_t t = 0; t < days_; ++t) {
      FOR_VECTORS(u) taint[u] = demand_[t][u] >= 0 ? taint[u] + demand_[t][u] * 0 : nan;
    }
    return taint;
  }

  template <bool kFirstDay>
  SIMD_INLINE Vec<T> price(int u, int64_t t, int64_t r, Vec<T> quantity) const {
    const int64_t j = t * options_ + r;
    // 0 times inf, for a full route under a hard capacity, is NaN, which max drops.
    const Vec<T> cost =
        detour_[j][u] + max(settings_[kPenalty][u] * (quantity - slack_[j][u]), Vec<T>{});
    if constexpr (!kFirstDay) return cost;
    const Vec<T> wanted = settings_[kFirstOption][u];
    return (wanted == T(kAnyOption)) | (wanted == T(r)) ? cost : splat(kInf<T>);
  }

  // Meets day t's demand from `level`, and writes the result to state k.
  SIMD_INLINE void consume(int u, int64_t t, int64_t k, Vec<T> value, Vec<T> level) const {
    const Vec<T> left = level - demand_[t][u];
    value_[k][u] = value + max(settings_[kHolding][u] * left, settings_[kStockout][u] * -left);
    stock_[k][u] = max(left, Vec<T>{});
  }

  template <bool kFirstDay>
  SIMD_INLINE void advance(int64_t t) const {
    const Lanes<T>& top = settings_[kMaxLevel];
    Lanes<T> best, saving, previous{}, delivered{};
    best.fill(kInf<T>);
    FOR_VECTORS(u) saving[u] = settings_[kSupplierHolding][u] * T(days_ - t);
    for (int64_t k = 0; k <= t; ++k) {
      Lanes<T> quantity, cheapest;
      FOR_VECTORS(u) quantity[u] = top[u] - stock_[k][u];
      cheapest.fill(kInf<T>);
      for (int64_t r = 0; r < options_; ++r) {
        FOR_VECTORS(u) cheapest[u] = min(price<kFirstDay>(u, t, r, quantity[u]), cheapest[u]);
      }
      FOR_VECTORS(u) {
        const Vec<T> candidate = value_[k][u] + (cheapest[u] - saving[u] * quantity[u]);
        if constexpr (kTrack) {
          previous[u] = candidate < best[u] ? splat(T(k)) : previous[u];
          delivered[u] = candidate < best[u] ? quantity[u] : delivered[u];
        }
        best[u] = min(candidate, best[u]);
        consume(u, t, k, value_[k][u], stock_[k][u]);
      }
    }
    FOR_VECTORS(u) {
      consume(u, t, t + 1, best[u], top[u]);
      if constexpr (kFirstDay) {
        value_[0][u] = settings_[kFirstOption][u] >= 0 ? splat(kInf<T>) : value_[0][u];
      }
      if constexpr (kTrack) {
        Vec<T> cheapest = splat(kInf<T>), option{};
        for (int64_t r = 0; r < options_; ++r) {
          const Vec<T> cost = price<kFirstDay>(u, t, r, delivered[u]);
          option = cost < cheapest ? splat(T(r)) : option;
          cheapest = min(cost, cheapest);
        }
        previous_[t][u] = previous[u];
        option_[t][u] = option;
      }
    }
  }

  void write(int64_t first, int count, const Lanes<T>& taint) const {
    Lanes<T> cost = value_[0], last{};
    for (int64_t k = 1; k <= days_; ++k) {
      FOR_VECTORS(u) {
        if constexpr (kTrack) last[u] = value_[k][u] < cost[u] ? splat(T(k)) : last[u];
        cost[u] = min(value_[k][u], cost[u]);
      }
    }
    FOR_VECTORS(u) cost[u] += taint[u];
    if (count == kTileLanes<T>) __builtin_memcpy(task_.cost + first, &cost, sizeof cost);
    else __builtin_memcpy(task_.cost + first, &cost, count * sizeof(T));
    if constexpr (!kTrack) return;
    for (int64_t t = days_ - 1; t >= 0; --t) {
      FOR_VECTORS(u) {
        const auto visit = (last[u] == T(t + 1)) & (cost[u] < kInf<T>);
        option_[t][u] = visit ? option_[t][u] : splat(T(-1));
        last[u] = visit ? previous_[t][u] : last[u];
      }
      int32_t* out = task_.option + first * days_ + t;
      for (int s = 0; s < count; ++s) out[s * days_] = int32_t(option_[t].lane(s));
    }
  }

  const InventoryTask<T>& task_;
  const int64_t days_, options_;
  Lanes<T>*const settings_, *const demand_, *const detour_, *const slack_;
  Lanes<T>*const value_, *const stock_;      // by state
  Lanes<T>*const previous_, *const option_;  // of the best visit on each day
  Lanes<T> option_taint_{};
};

template <class T>
void inventory(const InventoryTask<T>& task, void* scratch) {
  if (task.option) InventorySolver<T, true>(task, scratch).solve();
  else InventorySolver<T, false>(task, scratch).solve();
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
