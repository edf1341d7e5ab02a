// Chooses an instruction set at run time, and tells the loader what there is.
#include "kernels.h"

namespace jaxopt_suite {

namespace portable { extern const KernelTable kTable; }
namespace avx2 { extern const KernelTable kTable; }
namespace avx512 { extern const KernelTable kTable; }

const KernelTable* kernel_table(int32_t level) {
  if (level == 0) return &portable::kTable;
#ifdef HAVE_AVX2
  if (level == 1 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return &avx2::kTable;
  }
#endif
#ifdef HAVE_AVX512
  if (level == 2 && __builtin_cpu_supports("avx512f") &&
      __builtin_cpu_supports("avx512dq")) {
    return &avx512::kTable;
  }
#endif
  return nullptr;
}

}  // namespace jaxopt_suite

#pragma GCC visibility push(default)
extern "C" {

int32_t jaxopt_suite_abi_version() { return jaxopt_suite::kAbiVersion; }

int32_t jaxopt_suite_supports_simd(int32_t level) {
  return jaxopt_suite::kernel_table(level) != nullptr;
}

}  // extern "C"
#pragma GCC visibility pop
