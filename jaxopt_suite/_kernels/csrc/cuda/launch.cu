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

  int64_t index, count;

  template <class Phase>
  DEVICE void each(Phase phase) const {
    phase(int(threadIdx.x));
    __syncthreads();
  }

  template <class X>
  DEVICE X load(const X* from) const {
    return __ldg(from);
  }

  template <class X>
  DEVICE void store(X* to, X value) const {
    *to = value;
  }
};

extern __shared__ __align__(16) char shared_memory[];

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) entry(const Kernel kernel) {
  run_block(kernel, DeviceBlock{blockIdx.x, gridDim.x}, shared_memory);
}

int64_t shared_limit() {
  int device = 0, bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  return bytes;
}

// None of these calls waits or allocates, so a CUDA graph can record them.
struct Start {
  unsigned blocks;
  cudaStream_t stream;

  template <class Kernel>
  void operator()(const Kernel& kernel) const {
    // More than 48 KiB must be asked for. Always asking for the limit keeps other launches valid.
    if (kernel.shared_bytes() > 48 * 1024) {
      cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit());
    }
    entry<Kernel><<<blocks, Kernel::kThreads, kernel.shared_bytes(), stream>>>(kernel);
  }
};

const char* launch(const AnyKernel& kernel, int64_t blocks, void* stream) {
  std::visit(Start{unsigned(blocks), static_cast<cudaStream_t>(stream)}, kernel);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

constexpr Launcher kLauncher = {shared_limit, launch};

}  // namespace
}  // namespace jaxopt_suite::cuda

// Returns null to a caller that was built from another version.
extern "C" __attribute__((visibility("default"))) const jaxopt_suite::cuda::Launcher*
jaxopt_suite_cuda_launcher(int32_t abi_version) {
  return abi_version == jaxopt_suite::kAbiVersion ? &jaxopt_suite::cuda::kLauncher : nullptr;
}
