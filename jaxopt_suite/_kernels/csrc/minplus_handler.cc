// The XLA custom call of the min-plus product on a CPU.
#include "operands.h"

namespace jaxopt_suite {
namespace {

template <class T>
ffi::Future run(ffi::ThreadPool& pool, const Kernels<T>& kernels, const MinplusOperands& in) {
  MinplusBatch<T> batch;
  if (const char* fault = read(in, batch)) return refuse(fault);
  const int64_t rows = batch.whole.rows, depth = batch.whole.depth;
  const int64_t columns = batch.whole.columns;

  // A block of x stays in the second-level cache while the panels of a pass by.
  constexpr int64_t kRowBlock = 256, kColumnBlock = 1024;
  const int64_t row_blocks = ceil_div(rows, kRowBlock);
  const int64_t blocks = row_blocks * ceil_div(columns, kColumnBlock);
  // Tiny blocks are handed out in groups, or the threads would only fight for them.
  const int64_t block_work = std::min(rows, kRowBlock) * std::max<int64_t>(depth, 1) *
                             std::clamp<int64_t>(columns, 16, kColumnBlock);
  const int64_t group = 1 + 100'000 / std::max<int64_t>(block_work, 1);
  const int64_t total = batch.matrices * blocks;
  return parallel_for(
      pool, ceil_div(total, group), total * block_work > 500'000,
      kernels.minplus_scratch_bytes(kRowBlock, depth, std::min(columns, kColumnBlock)),
      [=](int64_t index, void* scratch) {
        for (int64_t b = index * group; b < std::min((index + 1) * group, total); ++b) {
          const int64_t m = b / blocks, row = b % blocks % row_blocks * kRowBlock;
          const int64_t column = b % blocks / row_blocks * kColumnBlock;
          kernels.minplus(batch.task(m, row, std::min(kRowBlock, rows - row), column,
                                     std::min(kColumnBlock, columns - column)),
                          scratch);
        }
      });
}

ffi::Future handle_minplus(
    ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out,
    ffi::Result<ffi::AnyBuffer> argmin, int32_t simd) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("minplus: this CPU lacks the requested instruction set");
  const MinplusOperands in{a, x, *out, *argmin};
  if (out->element_type() == ffi::F32) return run(pool, table->f32, in);
  if (out->element_type() == ffi::F64) return run(pool, table->f64, in);
  return refuse("minplus: only float32 and float64 are supported");
}

}  // namespace

EXPORT_HANDLER(jaxopt_suite_minplus, handle_minplus,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::AnyBuffer>()  // a
                   .Arg<ffi::AnyBuffer>()  // x
                   .Ret<ffi::AnyBuffer>()  // out
                   .Ret<ffi::AnyBuffer>()  // argmin
                   .Attr<int32_t>("simd"));

}  // namespace jaxopt_suite
