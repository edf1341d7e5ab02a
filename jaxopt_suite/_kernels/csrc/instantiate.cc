// Compiled once for each instruction set, with SIMD_NAMESPACE set to its name.
//
// Nothing that this file includes may call an inline function of the standard
// library: the linker keeps one copy of each, and could keep the AVX-512 one.
#include "inventory.h"
#include "kernels.h"
#include "ldl.h"
#include "minplus.h"
#include "simplices.h"
#include "split.h"
#include "stages.h"

namespace jaxopt_suite::SIMD_NAMESPACE {

template <class T>
constexpr Kernels<T> kKernels = {split_scratch_bytes<T>, split<T>,
                                 minplus_scratch_bytes<T>, minplus<T>,
                                 inventory_scratch_bytes<T>, inventory<T>,
                                 simplices_scratch_bytes<T>, simplices<T>,
                                 stages::run<T>};

constexpr Linalg kLinalg = {
    linalg::combine,        linalg::multiply,    linalg::add_gram,    linalg::cholesky,
    linalg::whiten,         linalg::solve_lower, linalg::solve_upper, linalg::multiply_squares,
    linalg::add_magnitudes, linalg::rescale,     ldl::factor,         ldl::solve};

extern const KernelTable kTable = {kKernels<float>, kKernels<double>, kLinalg};

}  // namespace jaxopt_suite::SIMD_NAMESPACE
