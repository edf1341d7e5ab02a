// What the CUDA kernels are written in, so that a CPU can replay them.
//
// A kernel is a struct of its operands with kThreads, `shared_bytes()`, and
// `run(block, shared, item)`, which does one of its `items()`. It is a series of phases:
// `block.each(f)` calls f(thread) in every thread, and ends in a barrier. Code between the
// phases is the same in all threads. What a thread keeps from one phase to the next is a
// `Block::Own<X>`, indexed by the thread. `block.load` and `block.store` reach global
// memory so that the replay can count the bytes.
//
// launch.cu has the GPU's Block, and handler.cc the CPU's.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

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

// The scenarios of a block, where a thread takes one. _call.py has the same. Shared memory
// limits how many threads run at once, and blocks of one warp waste the least of it.
constexpr int kLanes = 32;

// What such kernels have in common. A block's working arrays lie in its shared memory, or, where
// they do not fit, in its part of `scratch`.
template <bool kOnChip>
struct ByScenario {
  static constexpr int kThreads = kLanes;
  using Index = std::conditional_t<kOnChip, int32_t, int64_t>;

  int64_t bytes = 0;
  char* scratch = nullptr;  // [blocks, bytes]

  int64_t shared_bytes() const { return kOnChip ? bytes : 0; }

  template <class X>
  struct Array {
    Index offset;
    DEVICE X* in(char* memory) const { return reinterpret_cast<X*>(memory + offset); }
  };

  template <class X>
  void reserve(Array<X>& array, int64_t entries) {
    array.offset = Index(bytes), bytes += (entries * sizeof(X) + 15) / 16 * 16;
  }

  template <class Block>
  DEVICE char* memory(const Block& block, char* shared) const {
    return kOnChip ? shared : scratch + block.index * bytes;
  }
};

// One thread's array, laid out [index][lane]: each lane has its own bank, whatever the index.
template <class T>
struct Lane {
  T* data;

  template <class Index>
  DEVICE T& operator[](Index index) const {
    return data[index * kLanes];
  }
};

// The stride of rows that threads read in step. It keeps a column's entries in different banks.
template <class Index>
DEVICE Index odd(Index columns) {
  return columns | 1;
}

// Calls visit(entry, place) for a thread's share of contiguous rows, where `place` is for the odd
// stride. Neighbouring threads take neighbouring entries, so that global accesses coalesce.
template <class Index, class Visit>
DEVICE void for_entries(int thread, int rows, Index columns, Visit visit) {
  if (columns == 0) return;
  const Index padding = odd(columns) - columns, down = kLanes / columns, across = kLanes % columns;
  Index row = thread / columns, column = thread % columns;
#ifdef __CUDACC__
#pragma unroll 16  // few warps are resident, so each must have many loads in flight
#endif
  for (Index entry = thread; entry < rows * columns; entry += kLanes) {
    visit(entry, entry + row * padding);
    row += down, column += across;
    if (column >= columns) ++row, column -= columns;
  }
}

template <class Block, class Index, class Stored, class T>
DEVICE void read_rows(const Block& block, int thread, const Stored* from, int rows, Index columns,
                      T* to) {
  for_entries(thread, rows, columns,
              [&](Index entry, Index place) { to[place] = T(block.load(from + entry)); });
}

template <class Block, class Index, class T>
DEVICE void write_rows(const Block& block, int thread, const T* from, int rows, Index columns,
                       T* to) {
  for_entries(thread, rows, columns,
              [&](Index entry, Index place) { block.store(to + entry, from[place]); });
}

}  // namespace jaxopt_suite::cuda
