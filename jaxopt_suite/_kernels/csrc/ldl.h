// A sparse L D L' without pivoting, left-looking and by supernodes, and its solve.
// qp_analysis.cc finds the structure, and kernels.h describes it.
//
// A supernode's panel holds the rows of D L'. So an infinite pivot, whose inverse is 0,
// takes its unknown out of the system.
#pragma once

#include <sched.h>

#include "linalg.h"

namespace jaxopt_suite::SIMD_NAMESPACE::ldl {

using linalg::fused;
using linalg::kGroup;
using linalg::kLanes;
using linalg::V;
constexpr int kVectors = SIMD_BYTES == 64 ? 4 : 3;  // of a tile, which fills the registers

// Factored rows of a panel, and the panel that they update.
struct Elimination {
  const double *from, *inverse;
  int64_t length, depth;
  const int32_t* places;  // of each of the source's positions in the target
  double *target, *terms;
  int64_t stride;
};

template <int kWide>
SIMD_INLINE void subtract_tile(const Elimination& e, const double* factors, int64_t j, int64_t end,
                               int64_t i) {
  V total[kGroup][kWide] = {};
  const double* from = e.from + i;
  for (int64_t k = 0; k < e.depth; ++k, from += e.length) {
    V row[kWide];
    SIMD_UNROLL
    for (int v = 0; v < kWide; ++v) row[v] = load(from + v * kLanes);
    SIMD_UNROLL
    for (int r = 0; r < kGroup; ++r) {
      const V factor = splat(factors[k * kGroup + r]);
      SIMD_UNROLL
      for (int v = 0; v < kWide; ++v) total[r][v] = fused(factor, row[v], total[r][v]);
    }
  }
  SIMD_UNROLL
  for (int v = 0; v < kWide; ++v) {
    const int32_t* places = e.places + i + v * kLanes;
    const int64_t count = min<int64_t>(kLanes, e.length - i - v * kLanes);
    const bool adjacent = count == kLanes && places[kLanes - 1] - places[0] == kLanes - 1;
    SIMD_UNROLL
    for (int r = 0; r < kGroup; ++r) {
      if (j + r >= end) break;
      double* row = e.target + e.places[j + r] * e.stride;
      if (adjacent) {
        store(row + places[0], load(row + places[0]) - total[r][v]);
      } else {
        double lanes[kLanes];
        store(lanes, total[r][v]);
        for (int64_t w = 0; w < count; ++w) row[places[w]] -= lanes[w];
      }
    }
  }
}

template <int kWide>
inline void subtract_tiles(const Elimination& e, const double* factors, int64_t begin, int64_t end,
                           int64_t i) {
  for (; i + (kWide - 1) * kLanes < e.length; i += kWide * kLanes) {
    for (int64_t j = begin; j < min(end, i + kWide * kLanes); j += kGroup) {
      subtract_tile<kWide>(e, factors + (j - begin) * e.depth, j, end, i);
    }
  }
  if constexpr (kWide > 1) subtract_tiles<kWide - 1>(e, factors, begin, end, i);
}

// Updates the target's rows for the source's positions from `begin` to `end`. It also
// writes left of their diagonals, where nothing is read.
inline void subtract(const Elimination& e, int64_t begin, int64_t end, double* factors) {
  for (int64_t j = begin; j < end; j += kGroup) {
    double* packed = factors + (j - begin) * e.depth;
    typedef double Group __attribute__((vector_size(8 * kGroup), aligned(8), may_alias));
    Group terms = {};
    for (int64_t k = 0; k < e.depth; ++k) {
      const Group entries = *reinterpret_cast<const Group*>(e.from + k * e.length + j);
      *reinterpret_cast<Group*>(packed + k * kGroup) = entries * e.inverse[k];
      terms += entries * entries * __builtin_fabs(e.inverse[k]);
    }
    for (int r = 0; r < kGroup && j + r < end; ++r) e.terms[e.places[j + r]] += terms[r];
  }
  subtract_tiles<kVectors>(e, factors, begin, end, begin);
}

// The same for a depth of 1. Several rows at a time, as these loops are short.
template <int kRows>
SIMD_INLINE void subtract_column(const Elimination& e, int64_t j, int64_t end) {
  for (; j + kRows <= end; j += kRows) {
    double factors[kRows], *rows[kRows];
    SIMD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      factors[r] = e.from[j + r] * *e.inverse, rows[r] = e.target + e.places[j + r] * e.stride;
      e.terms[e.places[j + r]] += __builtin_fabs(factors[r] * e.from[j + r]);
    }
    for (int64_t i = j; i < e.length; ++i) {
      const double value = e.from[i];
      const int64_t place = e.places[i];
      SIMD_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r][place] -= factors[r] * value;
    }
  }
  if constexpr (kRows > 1) subtract_column<kRows / 2>(e, j, end);
}

// row[begin:end] -= factor * from[begin:end]
SIMD_INLINE void subtract_row(double* row, double factor, const double* from, int64_t begin, int64_t end) {
  const V negated = splat(-factor);
  for (; begin + kLanes <= end; begin += kLanes)
    store(row + begin, fused(negated, load(from + begin), load(row + begin)));
  for (; begin < end; ++begin) row[begin] -= factor * from[begin];
}

SIMD_INLINE void wait_for(const Ldl& f, int32_t node) {
  while (__atomic_load_n(f.done + node, __ATOMIC_ACQUIRE) != f.stamp) sched_yield();
}

inline bool factor(const Ldl& f, int32_t first_node, int32_t end_node, const LdlScratch& scratch) {
  int32_t *const where = scratch.where, *const places = scratch.places;
  double terms[kWidestSupernode];
  bool regular = true;
  for (int32_t s = first_node; s < end_node; ++s) {
    const Supernode &node = f.nodes[s], &next = f.nodes[s + 1];
    const int64_t width = next.first - node.first, length = next.rows - node.rows;
    double* const panel = f.values + node.values;
    for (int64_t i = 0; i < length; ++i) where[f.rows[node.rows + i]] = i, panel[i] = 0;
    if (width > 1) __builtin_memset(panel + length, 0, (width - 1) * length * sizeof(double));
    for (int32_t k = node.entries; k < next.entries; ++k) panel[f.offsets[k]] = f.entries[k];
    for (int64_t k = 0; k < width; ++k) panel[k * length + k] = f.diagonal[node.first + k], terms[k] = 0;

    for (int32_t u = node.updates; u < next.updates; ++u) {
      const auto [source, begin, end] = f.updates[u];
      const Supernode &own = f.nodes[source], &after = f.nodes[source + 1];
      const int32_t* rows = f.rows + own.rows;
      const int64_t depth = after.first - own.first, count = after.rows - own.rows;
      const double *from = f.values + own.values, *inverse = f.inverse + own.first;
      wait_for(f, source);
      if (depth == 1 && *inverse == 0) continue;
      for (int64_t i = begin; i < count; ++i) places[i] = where[rows[i]];
      const Elimination e = {from, inverse, count, depth, places, panel, terms, length};
      depth > 1 ? subtract(e, begin, end, scratch.factors) : subtract_column<4>(e, begin, end);
    }

    double* const inverse = f.inverse + node.first;
    for (int64_t i = 0; width > kGroup && i < length; ++i) places[i] = i;
    for (int64_t k = 0; k < width; ++k) {
      const int64_t group_end = min<int64_t>(k / kGroup * kGroup + kGroup, width);
      if (k > 0 && k % kGroup == 0) {
        subtract({panel, inverse, length, k, places, panel, terms, length}, k, group_end, scratch.factors);
      }
      // In a quasi-definite matrix, a pivot has the sign of its diagonal entry.
      double* row = panel + k * length;
      const double sign = __builtin_copysign(1, f.diagonal[node.first + k]), floor = f.least * terms[k];
      double pivot = sign * row[k];
      if (!(pivot > floor)) regular = false, pivot = max(max(1e4 * floor, -100 * pivot), 1e-290);
      inverse[k] = sign / pivot;
      for (int64_t j = k + 1; j < group_end; ++j) {
        const double factor = row[j] * inverse[k];
        terms[j] += __builtin_fabs(factor * row[j]);
        subtract_row(panel + j * length, factor, row, j, length);
      }
    }
    __atomic_store_n(f.done + s, f.stamp, __ATOMIC_RELEASE);
  }
  return regular;
}

inline void solve(const Ldl& f, int32_t nodes, double* x, double* local) {
  for (int32_t s = 0; s < nodes; ++s) {
    const Supernode &node = f.nodes[s], &next = f.nodes[s + 1];
    const int64_t width = next.first - node.first, length = next.rows - node.rows;
    const int32_t* rows = f.rows + node.rows;
    const double *row = f.values + node.values, *inverse = f.inverse + node.first;
    if (width == 1) {
      const double factor = x[node.first] * *inverse;
      for (int64_t i = 1; i < length; ++i) x[rows[i]] -= factor * row[i];
      continue;
    }
    // The triangle, and then all of its rows at once on what lies below.
    double* own = x + node.first;
    for (int64_t k = 0; k < width; ++k) {
      const double factor = local[k] = own[k] * inverse[k];
      for (int64_t j = k + 1; j < width; ++j) own[j] -= factor * row[k * length + j];
    }
    for (int64_t first = 0; first < width; first += kPad) {
      const int64_t end = min(first + kPad, width);
      for (int64_t i = width; i < length; i += kLanes) {
        V total = first ? load(local + i) : V{};
        for (int64_t k = first; k < end; ++k)
          total = fused(splat(local[k]), load(row + k * length + i), total);
        store(local + i, total);
      }
    }
    for (int64_t i = width; i < length; ++i) x[rows[i]] -= local[i];
  }
  for (int32_t s = nodes - 1; s >= 0; --s) {
    const Supernode &node = f.nodes[s], &next = f.nodes[s + 1];
    const int64_t width = next.first - node.first, length = next.rows - node.rows;
    const int32_t* rows = f.rows + node.rows;
    const double *panel = f.values + node.values, *inverse = f.inverse + node.first;
    double* own = x + node.first;
    if (width == 1) {
      double total = *own;
      for (int64_t i = length - 1; i > 0; --i) total -= panel[i] * x[rows[i]];
      *own = total * *inverse;
      continue;
    }
    for (int64_t i = width; i < length; ++i) local[i] = x[rows[i]];
    const int64_t whole = width + (length - width) / kLanes * kLanes;
    for (int64_t k = 0; k < width; ++k) {
      const double* row = panel + k * length;
      V totals = {};
      for (int64_t i = width; i < whole; i += kLanes)
        totals = fused(load(row + i), load(local + i), totals);
      double total = whole > width ? linalg::sum(totals) : 0;
      for (int64_t i = whole; i < length; ++i) total += row[i] * local[i];
      own[k] -= total;
    }
    for (int64_t k = width - 1; k >= 0; --k) {
      const double value = own[k] *= inverse[k];
      for (int64_t j = 0; j < k; ++j) own[j] -= panel[j * length + k] * value;
    }
  }
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE::ldl
