// Tiles of scenarios, one a SIMD lane, and their transposition from rows.
#pragma once

#include "simd.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

// A tile is several vectors wide, which hides latencies and shares the branches.
constexpr int kTileVectors = 4;
template <class T>
constexpr int kTileLanes = kTileVectors * kWidth<T>;

#define FOR_VECTORS(u) SIMD_UNROLL for (int u = 0; u < kTileVectors; ++u)

// One number for each scenario of a tile.
template <class T>
struct Lanes {
  Vec<T> v[kTileVectors];

  SIMD_INLINE Vec<T>& operator[](int u) { return v[u]; }
  SIMD_INLINE const Vec<T>& operator[](int u) const { return v[u]; }
  SIMD_INLINE T lane(int s) const { return reinterpret_cast<const T*>(v)[s]; }
  SIMD_INLINE void fill(T value) { FOR_VECTORS(u) v[u] = splat(value); }
};

// Transposes the first `columns` entries of `count` rows into out[0..columns-1]. Lanes
// past `count` repeat the last row.
template <class T>
void transpose_tile(const T* rows, int64_t stride, int count, int64_t columns, Lanes<T>* out) {
  constexpr int piece = kPiece<T>, width = kWidth<T>;
  for (int u = 0; u < kTileVectors; ++u) {
    if (columns < piece || (u + 1) * width > count) {
      for (int w = 0; w < width; ++w) {
        const T* row = rows + min(u * width + w, count - 1) * stride;
        for (int64_t j = 0; j < columns; ++j) {
          __builtin_memcpy(reinterpret_cast<T*>(&out[j][u]) + w, row + j, sizeof(T));
        }
      }
      continue;
    }
    const T* first = rows + u * width * stride;
    for (int64_t start = 0; start < columns; start += piece) {
      const int64_t j = min(start, columns - piece);  // the last block overlaps
      Vec<T> block[piece];
      load_columns(first + j, stride, block);
      SIMD_UNROLL
      for (int c = 0; c < piece; ++c) out[j + c][u] = block[c];
    }
  }
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE
