// One customer's deliveries under the order-up-to policy, one scenario a SIMD lane.
//
// State k is the last visit so far: 0 for none, or t + 1 for day t. It fixes the stock,
// so T days have T + 1 states. Ties go to the lowest state, then to the lowest option.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

template <class T>
size_t inventory_scratch_bytes(int64_t days, int64_t options) {
  return sizeof(Lanes<T>) * (kSettings + 2 * days * options + 5 * days);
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
        saving_(slack_ + days_ * options_),
        visit_(saving_ + days_),
        previous_(visit_ + days_),
        delivered_(previous_ + days_) {}

  void solve() {
    const bool varied = task_.settings.stride + task_.detours.stride + task_.slacks.stride > 0;
    for (int64_t first = 0; first < task_.scenarios; first += kTileLanes<T>) {
      const int count = min<int64_t>(kTileLanes<T>, task_.scenarios - first);
      if (first == 0 || varied) read_all_but_demands(first, count);
      fetch(task_.demands, first, count, days_, demand_);
      Lanes<T> cost, last{};
      if (options_ == 1) sweep<1>(cost, last);
      else if (options_ == 2) sweep<2>(cost, last);
      else if (options_ == 3) sweep<3>(cost, last);
      else sweep<0>(cost, last);
      FOR_VECTORS(u) {
        Vec<T> least{}, taint = lasting_taint_[u];
        for (int64_t t = 0; t < days_; ++t) {
          least = min(demand_[t][u], least);
          taint += demand_[t][u] * 0;
        }
        cost[u] = least < 0 ? splat(kNan<T>) : cost[u] + taint;
      }
      if (count == kTileLanes<T>) __builtin_memcpy(task_.cost + first, &cost, sizeof cost);
      else __builtin_memcpy(task_.cost + first, &cost, count * sizeof(T));
      if constexpr (kTrack) trace_back(first, count, cost, last);
    }
  }

 private:
  static void fetch(const Rows<T>& rows, int64_t first, int count, int64_t columns,
                    Lanes<T>* out) {
    if (rows.stride > 0) {
      transpose_tile(rows.data + first * rows.stride, rows.stride, count, columns, out);
    } else {
      for (int64_t j = 0; j < columns; ++j) out[j].fill(rows.data[j]);
    }
  }

  // Taints are 0 for the lanes whose input is valid, and NaN for the others.
  void read_all_but_demands(int64_t first, int count) {
    const int64_t entries = days_ * options_;
    fetch(task_.settings, first, count, kSettings, settings_);
    fetch(task_.detours, first, count, entries, detour_);
    fetch(task_.slacks, first, count, entries, slack_);
    FOR_VECTORS(u) {
      Vec<T> taint = settings_[kInitialLevel][u] * 0;
      for (int64_t j = 0; j < entries; ++j) {
        const Vec<T> detour = detour_[j][u];
        const auto sound = (detour == kInf<T>) | ((detour > -kInf<T>) & (slack_[j][u] >= 0));
        taint = sound ? taint : splat(kNan<T>);
      }
      lasting_taint_[u] = taint;
      // An option that day 0 may not use is a missing one.
      const Vec<T> wanted = settings_[kFirstOption][u];
      for (int64_t r = 0; r < min(options_, entries); ++r) {
        const auto allowed = (wanted == T(kAnyOption)) | (wanted == T(r));
        detour_[r][u] = allowed ? detour_[r][u] : splat(kInf<T>);
      }
      for (int64_t t = 0; t < days_; ++t) {
        saving_[t][u] = settings_[kSupplierHolding][u] * T(days_ - t);
      }
      settings_[kStockout][u] *= -1;  // the price of a negative stock
    }
  }

  // 0 times inf, for a full route under a hard capacity, is NaN, which max drops.
  static SIMD_INLINE Vec<T> price(Vec<T> quantity, Vec<T> detour, Vec<T> slack, Vec<T> penalty) {
    return detour + max(penalty * (quantity - slack), Vec<T>{});
  }

  // Follows each state to the last day in registers, and offers every later day a visit.
  // kFew is the number of options, which unrolls their loop, or 0 for any number.
  template <int kFew>
  void sweep(Lanes<T>& cost, Lanes<T>& last) const {
    // Copies, as a store of a vector could change anything that is read through `this`.
    const int64_t days = days_, options = kFew > 0 ? kFew : options_;
    const Lanes<T>*const settings = settings_, *const demand = demand_, *const slack = slack_;
    const Lanes<T>*const detour = detour_, *const saving = saving_;
    Lanes<T>*const visit = visit_, *const previous = previous_, *const delivered = delivered_;
    for (int64_t t = 0; t < days; ++t) visit[t].fill(kInf<T>);
    cost.fill(kInf<T>);

    for (int64_t k = 0; k <= days; ++k) {
      Lanes<T> value, level;
      const auto consume = [&](int u, int64_t t) {
        const Vec<T> left = level[u] - demand[t][u];
        value[u] += max(settings[kHolding][u] * left, settings[kStockout][u] * left);
        level[u] = max(left, Vec<T>{});
      };
      FOR_VECTORS(u) {
        value[u] = k == 0 ? Vec<T>{} : visit[k - 1][u];
        level[u] = settings[k == 0 ? kInitialLevel : kMaxLevel][u];
        if (k > 0) consume(u, k - 1);
      }
      for (int64_t t = k; t < days; ++t) {
        const Lanes<T>*const detours = detour + t * options, *const slacks = slack + t * options;
        FOR_VECTORS(u) {
          const Vec<T> quantity = settings[kMaxLevel][u] - level[u];
          Vec<T> cheapest = splat(kInf<T>);
          for (int64_t r = 0; r < options; ++r) {
            const Vec<T> own = price(quantity, detours[r][u], slacks[r][u], settings[kPenalty][u]);
            cheapest = kFew > 0 && r == 0 ? own : min(own, cheapest);
          }
          const Vec<T> candidate = value[u] + (cheapest - saving[t][u] * quantity);
          if constexpr (kTrack) {
            const auto better = candidate < visit[t][u];
            previous[t][u] = better ? splat(T(k)) : previous[t][u];
            delivered[t][u] = better ? quantity : delivered[t][u];
          }
          visit[t][u] = min(candidate, visit[t][u]);
          consume(u, t);
        }
        if (t > 0) continue;
        FOR_VECTORS(u) value[u] = settings[kFirstOption][u] >= 0 ? splat(kInf<T>) : value[u];
      }
      FOR_VECTORS(u) {
        if constexpr (kTrack) last[u] = value[u] < cost[u] ? splat(T(k)) : last[u];
        cost[u] = min(value[u], cost[u]);
      }
    }
  }

  void trace_back(int64_t first, int count, const Lanes<T>& cost, Lanes<T> last) const {
    const int64_t days = days_;
    for (int64_t t = days - 1; t >= 0; --t) {
      Lanes<T> chosen;
      FOR_VECTORS(u) {
        Vec<T> cheapest = splat(kInf<T>), option{};
        for (int64_t r = 0, j = t * options_; r < options_; ++r, ++j) {
          const Vec<T> own =
              price(delivered_[t][u], detour_[j][u], slack_[j][u], settings_[kPenalty][u]);
          option = own < cheapest ? splat(T(r)) : option;
          cheapest = min(own, cheapest);
        }
        const auto visited = (last[u] == T(t + 1)) & (cost[u] < kInf<T>);
        chosen[u] = visited ? option : splat(T(-1));
        last[u] = visited ? previous_[t][u] : last[u];
      }
      int32_t* out = task_.option + first * days + t;
      for (int s = 0; s < count; ++s) out[s * days] = int32_t(chosen.lane(s));
    }
  }

  const InventoryTask<T>& task_;
  const int64_t days_, options_;
  Lanes<T>*const settings_, *const demand_, *const detour_, *const slack_;
  Lanes<T>* const saving_;  // what the supplier saves on a unit that leaves on each day
  // Of the best visit on each day: its value, the state before it, and its quantity.
  Lanes<T>*const visit_, *const previous_, *const delivered_;
  Lanes<T> lasting_taint_{};  // of all but the demands
};

template <class T>
void inventory(const InventoryTask<T>& task, void* scratch) {
  if (task.option) InventorySolver<T, true>(task, scratch).solve();
  else InventorySolver<T, false>(task, scratch).solve();
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
