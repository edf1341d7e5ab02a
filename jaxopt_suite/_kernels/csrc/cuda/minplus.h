// The min-plus product on a GPU. ../minplus.h has the rules for NaN and for ties.
//
// What lies past an edge is read as +inf, which no minimum takes.
#pragma once

#include "block.h"

#ifdef __CUDACC__
#define DEVICE_UNROLL _Pragma("unroll")
#else
#define DEVICE_UNROLL
#endif

namespace jaxopt_suite::cuda {

template <class T>
DEVICE bool spoils(T value) {
  return !(value > -kInf<T>);
}

template <class T>
DEVICE void write_entry(const MinplusTask<T>& task, int64_t row, int64_t column, T value,
                        int32_t index, bool invalid) {
  if (row >= task.rows || column >= task.columns) return;
  task.out[row * task.stride + column] = invalid ? T(kNan<T>) : value;
  if (task.argmin) task.argmin[row * task.stride + column] = invalid ? -1 : index;
}

// For many rows. A block takes a tile of the result, and slabs of x and a pass through
// shared memory. Each thread keeps kOwn x kOwn entries, kSide apart, in registers.
template <class T, bool kTrack>
struct MinplusTiles {
  static constexpr int kSide = 16, kOwn = 4, kTile = kSide * kOwn, kSlab = 16;
  static constexpr int kThreads = kSide * kSide;
  struct Shared {
    T x[kTile][kSlab + 1], a[kSlab][kTile];
  };
  struct Entries {
    T value[kOwn][kOwn];
    int32_t index[kOwn][kOwn];
    bool bad_row[kOwn], bad_column[kOwn];
  };

  MinplusBatch<T> batch;

  DEVICE int64_t down() const { return (batch.whole.rows + kTile - 1) / kTile; }
  DEVICE int64_t across() const { return (batch.whole.columns + kTile - 1) / kTile; }
  DEVICE int64_t items() const { return batch.matrices * down() * across(); }

  int64_t shared_bytes() const { return sizeof(Shared); }

  template <class Block>
  DEVICE void run(const Block& block, char* memory, int64_t item) const {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int64_t column = item % across() * kTile, row = item / across() % down() * kTile;
    const MinplusTask<T> task = batch.task(item / across() / down(), row, batch.whole.rows - row,
                                           column, batch.whole.columns - column);
    typename Block::template Own<Entries> entries;
    block.each([&](int thread) {
      Entries& own = entries[thread];
      DEVICE_UNROLL
      for (int e = 0; e < kOwn * kOwn; ++e) {
        own.value[e / kOwn][e % kOwn] = kInf<T>;
        own.index[e / kOwn][e % kOwn] = -1;
        own.bad_row[e / kOwn] = own.bad_column[e % kOwn] = false;
      }
    });
    for (int64_t first = 0; first < task.depth; first += kSlab) {
      block.each([&](int thread) { load(task, first, thread, shared); });
      block.each([&](int thread) { accumulate(shared, first, thread, entries[thread]); });
    }
    block.each([&](int thread) {
      const Entries& own = entries[thread];
      DEVICE_UNROLL
      for (int e = 0; e < kOwn * kOwn; ++e) {
        const int r = e / kOwn, c = e % kOwn;
        write_entry(task, thread / kSide + r * kSide, thread % kSide + c * kSide, own.value[r][c],
                    own.index[r][c], own.bad_row[r] || own.bad_column[c]);
      }
    });
  }

  static DEVICE void load(const MinplusTask<T>& task, int64_t first, int thread, Shared& shared) {
    for (int e = thread; e < kTile * kSlab; e += kThreads) {
      const int r = e / kSlab, i = e % kSlab, k = e / kTile, c = e % kTile;
      const bool in_x = r < task.rows && first + i < task.depth;
      const bool in_a = c < task.columns && first + k < task.depth;
      shared.x[r][i] = in_x ? task.x[r * task.depth + first + i] : T(kInf<T>);
      shared.a[k][c] = in_a ? task.a[(first + k) * task.stride + c] : T(kInf<T>);
    }
  }

  static DEVICE void accumulate(const Shared& shared, int64_t first, int thread, Entries& own) {
    for (int i = 0; i < kSlab; ++i) {
      T x[kOwn], a[kOwn];
      DEVICE_UNROLL
      for (int e = 0; e < kOwn; ++e) {
        own.bad_row[e] |= spoils(x[e] = shared.x[thread / kSide + e * kSide][i]);
        own.bad_column[e] |= spoils(a[e] = shared.a[i][thread % kSide + e * kSide]);
      }
      DEVICE_UNROLL
      for (int e = 0; e < kOwn * kOwn; ++e) {
        const int r = e / kOwn, c = e % kOwn;
        const T sum = x[r] + a[c];
        if (kTrack && sum < own.value[r][c]) own.index[r][c] = int32_t(first + i);
        own.value[r][c] = std::fmin(sum, own.value[r][c]);
      }
    }
  }
};

// For few rows or columns, as when each scenario has its own matrix. A block takes
// `width()` entries of one row. Its threads share out the depth, and reduce in a tree.
template <class T>
struct MinplusReduction {
  static constexpr int kThreads = 256;
  struct Partial {
    T value;
    int32_t index;
    bool invalid;
  };
  struct Shared {
    Partial partial[kThreads];
  };

  MinplusBatch<T> batch;

  DEVICE int width() const {
    int width = 1;
    while (width < 32 && width < batch.whole.columns) width *= 2;
    return width;
  }
  DEVICE int64_t across() const { return (batch.whole.columns + width() - 1) / width(); }
  DEVICE int64_t items() const { return batch.matrices * batch.whole.rows * across(); }

  int64_t shared_bytes() const { return sizeof(Shared); }

  template <class Block>
  DEVICE void run(const Block& block, char* memory, int64_t item) const {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int wide = width();
    const int64_t column = item % across() * wide, row = item / across(), rows = batch.whole.rows;
    const MinplusTask<T> task =
        batch.task(row / rows, row % rows, 1, column, batch.whole.columns - column);
    block.each([&](int thread) {
      Partial own{kInf<T>, -1, false};
      const int c = thread % wide;
      for (int64_t i = thread / wide; c < task.columns && i < task.depth; i += kThreads / wide) {
        const T x = task.x[i], a = task.a[i * task.stride + c];
        own.invalid |= spoils(x) || spoils(a);
        if (x + a < own.value) own.value = x + a, own.index = int32_t(i);
      }
      shared.partial[thread] = own;
    });
    for (int half = kThreads / 2; half >= wide; half /= 2) {
      block.each([&](int thread) {
        if (thread >= half) return;
        Partial& own = shared.partial[thread];
        const Partial other = shared.partial[thread + half];
        if (other.value < own.value || (other.value == own.value && other.index < own.index)) {
          own.value = other.value, own.index = other.index;
        }
        own.invalid |= other.invalid;
      });
    }
    block.each([&](int thread) {
      const Partial& own = shared.partial[thread];
      if (thread < wide) write_entry(task, 0, thread, own.value, own.index, own.invalid);
    });
  }
};

}  // namespace jaxopt_suite::cuda
