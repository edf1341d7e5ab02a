// The XLA custom call of the split on a CPU.
#include "operands.h"

namespace jaxopt_suite {
namespace {

// Whatever is used as an index is checked here, whoever the caller is.
bool indices_in_range(const int32_t* tour, const int32_t* earliest, int64_t tours, int64_t n) {
  bool in_range = true;
  for (int64_t t = 0; t < tours; ++t, tour += n, earliest += n) {
    for (int64_t i = 0; i < n; ++i) {
      in_range &= (tour[i] >= 1) & (tour[i] <= n) & (earliest[i] >= 0) & (earliest[i] <= i);
    }
  }
  return in_range;
}

template <class T>
ffi::Future run(ffi::ThreadPool& pool, const Kernels<T>& kernels, const SplitOperands& in) {
  SplitBatch<T> batch;
  if (const char* fault = read(in, batch)) return refuse(fault);
  const SplitTask<T>& whole = batch.whole;
  const int64_t tours = batch.tours, n = whole.n, scenarios = whole.scenarios;
  if (!indices_in_range(whole.tour, whole.earliest, tours, n)) {
    return refuse("split: an index is out of range");
  }
  const int64_t chunk = chunk_size(pool, tours * scenarios), chunks = ceil_div(scenarios, chunk);
  const int64_t steps =
      tours * std::max(scenarios, kWidestTile) * n * std::max<int64_t>(in.max_vehicles, 1);
  return parallel_for(pool, tours * chunks, steps > 100'000,
                      kernels.split_scratch_bytes(n, in.max_vehicles, whole.marks != nullptr),
                      [=](int64_t index, void* scratch) {
                        const int64_t first = index % chunks * chunk;
                        const int64_t count = std::min(chunk, scenarios - first);
                        kernels.split(batch.task(index / chunks, first, count), scratch);
                      });
}

ffi::Future handle_split(
    ffi::ThreadPool pool, ffi::AnyBuffer tour, ffi::AnyBuffer cut_cost, ffi::AnyBuffer earliest,
    ffi::AnyBuffer time_used, ffi::AnyBuffer time_left, ffi::AnyBuffer stops,
    ffi::AnyBuffer capacity, ffi::AnyBuffer penalty, ffi::AnyBuffer demands,
    ffi::Result<ffi::AnyBuffer> cost, ffi::Result<ffi::AnyBuffer> marks, int64_t max_vehicles,
    int32_t simd) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("split: this CPU lacks the requested instruction set");
  const SplitOperands in{tour,     cut_cost, earliest, time_used, time_left, stops,
                         capacity, penalty,  demands,  *cost,     *marks,    max_vehicles};
  if (cost->element_type() == ffi::F32) return run(pool, table->f32, in);
  if (cost->element_type() == ffi::F64) return run(pool, table->f64, in);
  return refuse("split: only float32 and float64 are supported");
}

}  // namespace

EXPORT_HANDLER(jaxopt_suite_split, handle_split,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::AnyBuffer>()  // tour
                   .Arg<ffi::AnyBuffer>()  // cut_cost
                   .Arg<ffi::AnyBuffer>()  // earliest
                   .Arg<ffi::AnyBuffer>()  // time_used
                   .Arg<ffi::AnyBuffer>()  // time_left
                   .Arg<ffi::AnyBuffer>()  // stops
                   .Arg<ffi::AnyBuffer>()  // capacity
                   .Arg<ffi::AnyBuffer>()  // penalty
                   .Arg<ffi::AnyBuffer>()  // demands
                   .Ret<ffi::AnyBuffer>()  // cost
                   .Ret<ffi::AnyBuffer>()  // marks
                   .Attr<int64_t>("max_vehicles")
                   .Attr<int32_t>("simd"));

}  // namespace jaxopt_suite
