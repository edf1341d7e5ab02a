// All that needs nvcc: the GPU's Block, and the launch. Untested on a GPU.
#include <cuda_runtime.h>

#include "launch.h"

namespace jaxopt_suite::cuda {
namespace {

struct DeviceBlock {
  template <class X>
  struct Own {
    X value;
    DEVICE X& operator[](int) { return value; }
  };

  int64_t index;

  template <class Phase>
  DEVICE void each(Phase phase) const {
    phase(int(threadIdx.x));
    __syncthreads();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) entry(const Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  run_block(kernel, DeviceBlock{blockIdx.x}, shared, gridDim.x);
}

struct Start {
  unsigned blocks;
  cudaStream_t stream;

  template <class Kernel>
  void operator()(const Kernel& kernel) const {
    entry<Kernel><<<blocks, Kernel::kThreads, 0, stream>>>(kernel);
  }
};

const char* launch(const AnyKernel& kernel, int64_t blocks, void* stream) {
  std::visit(Start{unsigned(blocks), static_cast<cudaStream_t>(stream)}, kernel);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace
}  // namespace jaxopt_suite::cuda

// Returns null to a caller that was built from another version.
extern "C" __attribute__((visibility("default"))) jaxopt_suite::cuda::Launcher
jaxopt_suite_cuda_launcher(int32_t abi_version) {
  return abi_version == jaxopt_suite::kAbiVersion ? jaxopt_suite::cuda::launch : nullptr;
}
