// The XLA custom call that puts rows on their simplices. _simplices.py describes it.
#include "handler.h"

namespace jaxopt_suite {
namespace simplices {

struct Operands {
  ffi::AnyBuffer z, floors, w, totals, guesses, peaks, thresholds, sums;
};

// Each block of rows has its own sums, so that they do not depend on the threads.
template <class T>
ffi::Future run(ffi::ThreadPool& pool, const Kernels<T>& kernels, const Operands& in) {
  const auto shape = in.sums.dimensions();
  if (shape.size() != 3 || in.peaks.dimensions().size() != 2) {
    return refuse("simplices: the results have the wrong number of axes");
  }
  const int64_t batch = shape[0], blocks = shape[1], c = shape[2], n = in.peaks.dimensions()[1];
  const auto type = in.sums.element_type();
  bool fit = n > 0 && c > 0 && blocks > 0 && has(in.peaks, type, {batch, n}) &&
             has(in.thresholds, type, {batch, n});
  auto rows_of = [&](const ffi::AnyBuffer& buffer, auto... sizes) {
    const bool own = has(buffer, type, {batch, sizes...});
    fit &= own || has(buffer, type, {1, sizes...});
    return Rows<T>{data<T>(buffer), own * (sizes * ...)};
  };
  const Rows<T> z = rows_of(in.z, n, c), w = rows_of(in.w, c);
  const Rows<T> totals = rows_of(in.totals, n), guesses = rows_of(in.guesses, n);
  const Rows<T> floors = in.floors.element_count() ? rows_of(in.floors, n, c) : Rows<T>{};
  if (!fit) return refuse("simplices: the operands' shapes or types do not agree");

  const int64_t size = ceil_div(ceil_div(n, blocks), kWidestTile) * kWidestTile;
  T *peaks = data<T>(in.peaks), *thresholds = data<T>(in.thresholds), *sums = data<T>(in.sums);
  return parallel_for(
      pool, batch * blocks, batch * n * c > 100'000, kernels.simplices_scratch_bytes(c),
      [=, solve = kernels.simplices](int64_t task, void* scratch) {
        const int64_t b = task / blocks, first = std::min(task % blocks * size, n);
        auto at = [=](Rows<T> x, int64_t i) { return x.data ? x.data + b * x.stride + i : nullptr; };
        solve({std::min(size, n - first), c, at(z, first * c), at(floors, first * c), at(w, 0),
               at(totals, first), at(guesses, first), peaks + b * n + first,
               thresholds + b * n + first, sums + task * c},
              scratch);
      });
}

ffi::Future handle(ffi::ThreadPool pool, ffi::AnyBuffer z, ffi::AnyBuffer floors, ffi::AnyBuffer w,
                   ffi::AnyBuffer totals, ffi::AnyBuffer guesses, ffi::Result<ffi::AnyBuffer> peaks,
                   ffi::Result<ffi::AnyBuffer> thresholds, ffi::Result<ffi::AnyBuffer> sums,
                   int32_t simd) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("simplices: this CPU lacks the requested instruction set");
  const Operands in{z, floors, w, totals, guesses, *peaks, *thresholds, *sums};
  if (sums->element_type() == ffi::F32) return run(pool, table->f32, in);
  if (sums->element_type() == ffi::F64) return run(pool, table->f64, in);
  return refuse("simplices: only float32 and float64 are supported");
}

}  // namespace simplices

EXPORT_HANDLER(jaxopt_suite_simplices, simplices::handle,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::AnyBuffer>()  // z
                   .Arg<ffi::AnyBuffer>()  // floors, or no entries
                   .Arg<ffi::AnyBuffer>()  // w
                   .Arg<ffi::AnyBuffer>()  // totals
                   .Arg<ffi::AnyBuffer>()  // guesses
                   .Ret<ffi::AnyBuffer>()  // peaks
                   .Ret<ffi::AnyBuffer>()  // thresholds
                   .Ret<ffi::AnyBuffer>()  // each block's sums
                   .Attr<int32_t>("simd"));

}  // namespace jaxopt_suite
