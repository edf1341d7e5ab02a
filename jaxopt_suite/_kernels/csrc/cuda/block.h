// What the CUDA kernels are written in, so that a CPU can replay them.
//
// A kernel is a struct of its operands with kThreads, a type Shared for its shared
// memory, and `run(block, shared, item)`, which does one of its `items()`. It is a series
// of phases: `block.each(f)` calls f(thread) in every thread, and ends in a barrier. Code
// between the phases is the same in all threads. What a thread keeps from one phase to
// the next is a `Block::Own<X>`, indexed by the thread.
//
// launch.cu has the GPU's Block, and handler.cc the CPU's.
#pragma once

#include <cmath>
#include <limits>

#include "../batches.h"

namespace jaxopt_suite::cuda {

template <class T>
constexpr T kInf = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr T kLargest = std::numeric_limits<T>::max();

// Both return b where either is NaN.
template <class T>
DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}

// The scenarios of a block, where a thread takes one. _cuda.py has the same.
constexpr int kLanes = 128;

// One thread's array in scratch laid out [index][lane], where neighbours coalesce.
template <class T>
struct Strided {
  T* data;
  int64_t stride = kLanes;

  DEVICE T& operator[](int64_t index) const { return data[index * stride]; }
};

// Rows pass through this on their way to and from scratch. The odd width keeps a
// column's entries in different banks.
constexpr int kStageColumns = 32;
template <class T>
struct Stage {
  T tile[kLanes][kStageColumns + 1];
};

// Transposes the first `columns` entries of `count` rows into out[column][lane].
// Neighbouring threads read neighbouring addresses, and write them too.
template <class Block, class T, class Stored>
DEVICE void read_rows(const Block& block, Stage<T>& stage, const Stored* rows, int64_t stride,
                      int count, int64_t columns, T* out) {
  for (int64_t first = 0; first < columns; first += kStageColumns) {
    const int width = lesser<int64_t>(kStageColumns, columns - first);
    block.each([&](int thread) {
      for (int e = thread; e < count * width; e += kLanes) {
        stage.tile[e / width][e % width] = T(rows[e / width * stride + first + e % width]);
      }
    });
    block.each([&](int thread) {
      if (thread >= count) return;
      for (int c = 0; c < width; ++c) out[(first + c) * kLanes + thread] = stage.tile[thread][c];
    });
  }
}

// The reverse, into whole rows.
template <class Block, class T, class Stored>
DEVICE void write_rows(const Block& block, Stage<T>& stage, const T* in, int count,
                       int64_t columns, Stored* rows) {
  for (int64_t first = 0; first < columns; first += kStageColumns) {
    const int width = lesser<int64_t>(kStageColumns, columns - first);
    block.each([&](int thread) {
      if (thread >= count) return;
      for (int c = 0; c < width; ++c) stage.tile[thread][c] = in[(first + c) * kLanes + thread];
    });
    block.each([&](int thread) {
      for (int e = thread; e < count * width; e += kLanes) {
        rows[e / width * columns + first + e % width] = Stored(stage.tile[e / width][e % width]);
      }
    });
  }
}

}  // namespace jaxopt_suite::cuda
