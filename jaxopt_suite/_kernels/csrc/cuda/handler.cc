// The XLA custom call of the CUDA kernels, and one that replays them on a CPU.
//
// Both take the operands and results of the CPU's call that `kernel` names, and scratch
// memory as one more result.
#include <cstring>
#include <string_view>
#include <vector>

#include "../operands.h"
#include "launch.h"

namespace jaxopt_suite::cuda {
namespace {

using Buffers = std::vector<ffi::AnyBuffer>;

// A block of a kernel by scenario takes one tile after another. This many fill the 132
// multiprocessors of an H100, and _call.py has the same.
constexpr int64_t kMostBlocks = 132 * 32;

struct Queue {
  const Launcher& launcher;
  void* stream;

  template <class Kernel>
  const char* start(const Kernel& kernel, int64_t most_blocks = 1 << 20) const {
    const int64_t blocks = std::min(kernel.items(), most_blocks);
    return blocks > 0 ? launcher.launch(kernel, blocks, stream) : nullptr;
  }
};

template <template <class, bool> class Kernel, class T, class Operands>
const char* start_by_scenario(const Queue& queue, const Operands& in, const ffi::AnyBuffer& scratch) {
  decltype(Kernel<T, true>::batch) batch;
  if (const char* fault = read(in, batch)) return fault;
  if (const Kernel<T, true> kernel(batch); kernel.bytes <= queue.launcher.shared_limit()) {
    return queue.start(kernel, kMostBlocks);
  }
  Kernel<T, false> kernel(batch);
  const int64_t blocks = scratch.size_bytes() / kernel.bytes;
  if (blocks < 1 && kernel.items() > 0) return "the scratch memory is too small";
  kernel.scratch = data<char>(scratch);
  return queue.start(kernel, blocks);
}

template <class T>
const char* start_minplus(const Queue& queue, const MinplusOperands& in) {
  MinplusBatch<T> batch;
  if (const char* fault = read(in, batch)) return fault;
  // Most of a tile would lie past the edge, and there is a depth or a width to share out.
  const MinplusTask<T>& whole = batch.whole;
  if (whole.rows < 8 || (whole.columns < 8 && whole.depth >= 64)) {
    return queue.start(MinplusReduction<T>{batch});
  }
  return whole.argmin ? queue.start(MinplusTiles<T, true>{batch})
                      : queue.start(MinplusTiles<T, false>{batch});
}

template <class T>
const char* start(const Queue& queue, std::string_view kernel, const Buffers& in,
                  const Buffers& out, int64_t max_vehicles) {
  if (kernel == "split" && in.size() == 9) {
    const SplitOperands operands{in[0], in[1], in[2], in[3],  in[4],  in[5],
                                 in[6], in[7], in[8], out[0], out[1], max_vehicles};
    return start_by_scenario<SplitKernel, T>(queue, operands, out[2]);
  }
  if (kernel == "inventory" && in.size() == 4) {
    const InventoryOperands operands{in[0], in[1], in[2], in[3], out[0], out[1]};
    return start_by_scenario<InventoryKernel, T>(queue, operands, out[2]);
  }
  if (kernel == "minplus" && in.size() == 2) {
    return start_minplus<T>(queue, {in[0], in[1], out[0], out[1]});
  }
  return "no kernel has this name and number of operands";
}

ffi::Error handle(const Queue& queue, ffi::RemainingArgs args, ffi::RemainingRets results,
                  std::string_view kernel, int64_t max_vehicles) {
  Buffers in, out;
  for (size_t i = 0; i < args.size(); ++i) {
    auto buffer = args.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return buffer.error();
    in.push_back(*buffer);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return buffer.error();
    out.push_back(**buffer);
  }
  const char* fault = "there must be 3 results, the first in float32 or float64";
  if (out.size() == 3 && out[0].element_type() == ffi::F32) {
    fault = start<float>(queue, kernel, in, out, max_vehicles);
  } else if (out.size() == 3 && out[0].element_type() == ffi::F64) {
    fault = start<double>(queue, kernel, in, out, max_vehicles);
  }
  return fault ? ffi::Error::Internal(std::string("CUDA kernel: ") + fault)
               : ffi::Error::Success();
}

std::atomic<int64_t> replayed_bytes = -1;  // of global memory, or -1 while they are not counted

// Threads take turns, in an order that flips with each phase, so that one which relies
// on another's work within a phase gets a wrong result.
template <int kThreads>
struct HostBlock {
  template <class X>
  using Own = X[kThreads];

  int64_t index, count;
  mutable bool reversed;
  mutable int64_t bytes = 0;

  template <class Phase>
  void each(Phase phase) const {
    reversed = !reversed;
    for (int i = 0; i < kThreads; ++i) phase(reversed ? kThreads - 1 - i : i);
  }

  template <class X>
  X load(const X* from) const {
    return bytes += sizeof(X), *from;
  }

  template <class X>
  void store(X* to, X value) const {
    bytes += sizeof(X), *to = value;
  }
};

// Shared memory starts as NaN. Few blocks run, so that each takes several items, unless their
// traffic is counted. That of scratch counts as if each byte were written once and read once.
const char* replay(const AnyKernel& any, int64_t blocks, void*) {
  const bool counts = replayed_bytes >= 0;
  if (!counts) blocks = std::min<int64_t>(blocks, 2);
  const auto run = [&](const auto& kernel) {
    using Kernel = std::decay_t<decltype(kernel)>;
    int64_t bytes = 0;
    if constexpr (std::is_base_of_v<ByScenario<false>, Kernel>) bytes = 2 * kernel.items() * kernel.bytes;
    for (int64_t index = blocks - 1; index >= 0; --index) {
      std::vector<char> shared(kernel.shared_bytes(), -1);
      const HostBlock<Kernel::kThreads> block{index, blocks, index % 2 == 1};
      run_block(kernel, block, shared.data());
      bytes += block.bytes;
    }
    if (counts) replayed_bytes += bytes;
  };
  std::visit(run, any);
  return nullptr;
}

constexpr Launcher kReplay = {[]() -> int64_t { return 227 * 1024; }, replay};  // an H100's limit
std::atomic<const Launcher*> device_launcher{nullptr};

ffi::Error on_device(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                     std::string_view kernel, int64_t max_vehicles) {
  const Launcher* launcher = device_launcher;
  if (!launcher) return ffi::Error::Internal("the CUDA kernels are not loaded");
  return handle({*launcher, stream}, args, results, kernel, max_vehicles);
}

ffi::Error on_host(ffi::RemainingArgs args, ffi::RemainingRets results, std::string_view kernel,
                   int64_t max_vehicles) {
  return handle({kReplay, nullptr}, args, results, kernel, max_vehicles);
}

template <class Binding>
auto with_operands(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("kernel")
      .template Attr<int64_t>("max_vehicles");
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void jaxopt_suite_set_launcher(
    const Launcher* launcher) {
  device_launcher = launcher;
}

// Returns the bytes of global memory that replays have moved since the last call, if that began a count.
extern "C" __attribute__((visibility("default"))) int64_t jaxopt_suite_count_traffic(bool begin) {
  return replayed_bytes.exchange(begin ? 0 : -1);
}

EXPORT_HANDLER(jaxopt_suite_cuda, on_device,
               with_operands(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()),
               {ffi::Traits::kCmdBufferCompatible});
EXPORT_HANDLER(jaxopt_suite_replay, on_host, with_operands(ffi::Ffi::Bind()));

}  // namespace jaxopt_suite::cuda
