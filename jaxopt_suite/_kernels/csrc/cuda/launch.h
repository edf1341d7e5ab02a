// The boundary between the handlers, which any C++ compiler builds, and the library that
// nvcc builds.
#pragma once

#include <variant>

#include "inventory.h"
#include "minplus.h"
#include "split.h"

namespace jaxopt_suite::cuda {

template <class... T>
using KernelOf = std::variant<SplitKernel<T, true>..., SplitKernel<T, false>...,
                              InventoryKernel<T, true>..., InventoryKernel<T, false>...,
                              MinplusReduction<T>..., MinplusTiles<T, false>...,
                              MinplusTiles<T, true>...>;
using AnyKernel = KernelOf<float, double>;

struct Launcher {
  // The most shared memory that a block can have on the current device.
  int64_t (*shared_limit)();
  // Starts a kernel on a stream, without waiting for it. Returns null, or what went wrong.
  const char* (*launch)(const AnyKernel&, int64_t blocks, void* stream);
};

// One block's share of a kernel's items.
template <class Kernel, class Block>
DEVICE void run_block(const Kernel& kernel, const Block& block, char* shared) {
  const int64_t items = kernel.items();
  for (int64_t item = block.index; item < items; item += block.count) kernel.run(block, shared, item);
}

}  // namespace jaxopt_suite::cuda
