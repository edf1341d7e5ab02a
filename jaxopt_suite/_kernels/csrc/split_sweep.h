// The split recursion over one tile:
//
//   to[i] = cut_cost[i] + min over p < i of (from[p] + price of the load of p+1..i).
//
// Demands are not negative, so the p whose route fits form a window that only moves
// right. Two pointers serve all lanes, and no branch depends on a single lane:
//
//   p < lo         overloaded in every lane. All these prices rise alike with i, so
//                  only the best of them is kept (and none under a hard capacity).
//   lo <= p < hi   fits in some lanes: a masked minimum.
//   hi <= p < i    fits in every lane: a sliding minimum, in constant time.
//
// Ties go to the lowest p.
#pragma once

#include "schedule.h"
#include "split_tile.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

// A running minimum for each lane and, if kTrack, the p that gave it.
template <class T, bool kTrack>
struct Best {
  Lanes<T> value, index;

  SIMD_INLINE void clear() {
    value.fill(kInf<T>);
    if constexpr (kTrack) index.fill(0);
  }
  // Candidates come in rising p.
  SIMD_INLINE void offer(int u, Vec<T> candidate, Vec<T> p) {
    if constexpr (kTrack) index[u] = candidate < value[u] ? p : index[u];
    value[u] = min(candidate, value[u]);
  }
  // Or they come in falling p.
  SIMD_INLINE void offer_earlier(int u, Vec<T> candidate, Vec<T> p) {
    if constexpr (kTrack) index[u] = candidate <= value[u] ? p : index[u];
    value[u] = min(candidate, value[u]);
  }
};

// The minimum of values[front..back], both ends moving right, by two stacks: suffix
// minima up to a pivot, and a running minimum from there on.
template <class T, bool kTrack>
class SlidingMinimum {
 public:
  SlidingMinimum(const Lanes<T>* values, Lanes<T>* suffix, Lanes<T>* suffix_index)
      : values_(values), suffix_(suffix), suffix_index_(suffix_index) {
    recent_.clear();
  }

  // Once called, it is called for every later `back` while the window is not empty.
  SIMD_INLINE void offer_to(Best<T, kTrack>& best, int64_t front, int64_t back) {
    if (front >= pivot_) {
      rebuild(front, back);
    } else {
      FOR_VECTORS(u) recent_.offer(u, values_[back][u], splat(T(back)));
    }
    FOR_VECTORS(u) {
      best.offer(u, suffix_[front][u], kTrack ? suffix_index_[front][u] : Vec<T>{});
      best.offer(u, recent_.value[u], kTrack ? recent_.index[u] : Vec<T>{});
    }
  }

 private:
  SIMD_INLINE void rebuild(int64_t front, int64_t back) {
    Lanes<T> value, index{};
    value.fill(kInf<T>);
    for (int64_t p = back; p >= front; --p) {
      FOR_VECTORS(u) {
        if constexpr (kTrack) {
          index[u] = values_[p][u] <= value[u] ? splat(T(p)) : index[u];
          suffix_index_[p][u] = index[u];
        }
        suffix_[p][u] = value[u] = min(values_[p][u], value[u]);
      }
    }
    pivot_ = back + 1;
    recent_.clear();
  }

  const Lanes<T>* values_;
  Lanes<T>*suffix_, *suffix_index_;
  Best<T, kTrack> recent_;
  int64_t pivot_ = 0;
};

// What one sweep reads and writes. Without a fleet limit `from` is `to`.
template <class T>
struct Layer {
  const Lanes<T>* from;
  Lanes<T>* to;
  Lanes<T>* predecessor;  // written if kTrack
  int64_t first, last;    // the range of i
  Lanes<T>*suffix, *suffix_index;
};

// kSliding pays on long routes only; without it hi stays at i.
template <class T, bool kHard, bool kTrack, bool kSliding>
void sweep(const SplitTask<T>& task, const Tile<T>& tile, const Layer<T>& layer) {
  const Lanes<T>* load = tile.load;
  const Lanes<T>* from = layer.from;
  const Lanes<T> capacity = tile.capacity, penalty = tile.penalty;
  // A limit on time ends routes at any p, which both shortcuts cannot follow.
  const bool timed = !kSliding && (task.time_used || task.stops);
  SlidingMinimum<T, kTrack> fitting(from, layer.suffix, layer.suffix_index);
  Lanes<T> overloaded_value, overloaded_load{}, overloaded_index{};
  overloaded_value.fill(kInf<T>);
  int64_t lo = 0, hi = 0, barrier = 0;

  for (int64_t i = layer.first; i <= layer.last; ++i) {
    tile.prefetch_next(i);
    Lanes<T> threshold;  // the route p+1..i fits where load[p] >= threshold
    FOR_VECTORS(u) threshold[u] = load[i][u] - capacity[u];
    const auto priced = [&](int u, Vec<T> value, Vec<T> load_before) {
      if constexpr (kHard) return where_at_least<T>(load_before, threshold[u], value);
      else return value + penalty[u] * max(threshold[u] - load_before, Vec<T>{});
    };

    if (task.earliest[i - 1] > barrier) {
      barrier = task.earliest[i - 1];
      lo = max(lo, barrier);
      overloaded_value.fill(kInf<T>);
    }
    for (; lo < i - 1 && (kHard || !timed); ++lo) {
      Vec<T> slack = splat(-kInf<T>);
      FOR_VECTORS(u) slack = max(load[lo][u] - threshold[u], slack);
      if (any_at_least<T>(slack, Vec<T>{})) break;
      if constexpr (!kHard) {
        FOR_VECTORS(u) {
          const auto better = priced(u, from[lo][u], load[lo][u]) <
                              priced(u, overloaded_value[u], overloaded_load[u]);
          overloaded_value[u] = better ? from[lo][u] : overloaded_value[u];
          overloaded_load[u] = better ? load[lo][u] : overloaded_load[u];
          if constexpr (kTrack) {
            overloaded_index[u] = better ? splat(T(lo)) : overloaded_index[u];
          }
        }
      }
    }
    for (hi = kSliding ? max(hi, lo) : i; hi < i; ++hi) {
      Vec<T> excess{};
      FOR_VECTORS(u) excess = max(threshold[u] - load[hi][u], excess);
      if (!any_at_least<T>(excess, splat(T(1)))) break;
    }

    Best<T, kTrack> best;
    best.clear();
    if constexpr (!kHard) {
      FOR_VECTORS(u) {
        best.offer(u, priced(u, overloaded_value[u], overloaded_load[u]),
                   overloaded_index[u]);
      }
    }
    if (timed && task.stops) {
      Schedule<T> route(task.stops[i - 1]);
      for (int64_t p = i - 1; p >= lo && route.prepend(task.stops[p], p == i - 1); --p) {
        if (!route.can_start(task.stops[p])) continue;
        if (task.time_used && task.time_used[p] > task.time_left[i - 1]) continue;
        FOR_VECTORS(u) best.offer_earlier(u, priced(u, from[p][u], load[p][u]), splat(T(p)));
      }
    } else {
      for (int64_t p = lo; p < hi; ++p) {
        if (timed && task.time_used[p] > task.time_left[i - 1]) continue;
        FOR_VECTORS(u) best.offer(u, priced(u, from[p][u], load[p][u]), splat(T(p)));
      }
    }
    if (kSliding && hi < i) fitting.offer_to(best, hi, i - 1);

    const T cut_cost = task.cut_cost[i];
    FOR_VECTORS(u) {
      layer.to[i][u] = best.value[u] + cut_cost;
      if constexpr (kTrack) layer.predecessor[i][u] = best.index[u];
    }
  }
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
