// The XLA custom call of the inventory reinsertion on a CPU.
#include "operands.h"

namespace jaxopt_suite {
namespace {

template <class T>
ffi::Future run(ffi::ThreadPool& pool, const Kernels<T>& kernels, const InventoryOperands& in) {
  InventoryBatch<T> batch;
  if (const char* fault = read(in, batch)) return refuse(fault);
  const int64_t scenarios = batch.whole.scenarios, days = batch.whole.days;
  const int64_t options = batch.whole.options, chunk = chunk_size(pool, scenarios);
  return parallel_for(pool, ceil_div(scenarios, chunk),
                      scenarios * days * days * (options + 2) > 1'000'000,
                      kernels.inventory_scratch_bytes(days, options),
                      [=](int64_t index, void* scratch) {
                        const int64_t first = index * chunk;
                        const int64_t count = std::min(chunk, scenarios - first);
                        kernels.inventory(batch.task(first, count), scratch);
                      });
}

ffi::Future handle_inventory(
    ffi::ThreadPool pool, ffi::AnyBuffer settings, ffi::AnyBuffer demands, ffi::AnyBuffer detours,
    ffi::AnyBuffer slacks, ffi::Result<ffi::AnyBuffer> cost, ffi::Result<ffi::AnyBuffer> option,
    int32_t simd) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("inventory: this CPU lacks the requested instruction set");
  const InventoryOperands in{settings, demands, detours, slacks, *cost, *option};
  if (cost->element_type() == ffi::F32) return run(pool, table->f32, in);
  if (cost->element_type() == ffi::F64) return run(pool, table->f64, in);
  return refuse("inventory: only float32 and float64 are supported");
}

}  // namespace

EXPORT_HANDLER(jaxopt_suite_inventory, handle_inventory,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::AnyBuffer>()  // settings
                   .Arg<ffi::AnyBuffer>()  // demands
                   .Arg<ffi::AnyBuffer>()  // detours
                   .Arg<ffi::AnyBuffer>()  // slacks
                   .Ret<ffi::AnyBuffer>()  // cost
                   .Ret<ffi::AnyBuffer>()  // option
                   .Attr<int32_t>("simd"));

}  // namespace jaxopt_suite
