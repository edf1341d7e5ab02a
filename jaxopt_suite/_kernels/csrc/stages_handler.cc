// The XLA custom call of stages.h. Each operand starts with an axis of the batch, or of 1.
#include <vector>

#include "handler.h"

namespace jaxopt_suite {
namespace stages {

// The entries of each operand of one problem, and then of the result.
std::vector<int64_t> entries(StageOperation operation, const StageShape& s) {
  const int64_t variables = s.count * s.size, defects = (s.count - 1) * s.states, rows = s.count * s.rows;
  const int64_t H = variables * s.size, F = defects * s.size, G = rows * s.size;
  switch (operation) {
    case kTimes: return {G, variables, rows};
    case kTransposedTimes: return {G, rows, variables};
    case kJvp: return {F, G, 1, variables, defects + rows};
    case kVjp: return {F, G, 1, defects + rows, variables};
    case kRegularize: return {H, G, variables, rows, H};
    case kFactor: return {H, F, H};
    case kSolve: return {H, F, variables, defects, variables + defects};
  }
  return {};
}

template <class T>
ffi::Future run(ffi::ThreadPool& pool, const Kernels<T>& kernels, StageOperation operation,
                const StageShape& s, const ffi::RemainingArgs& args, ffi::AnyBuffer out) {
  const std::vector<int64_t> sizes = entries(operation, s);
  if (sizes.size() != args.size() + 1 || out.dimensions().size() == 0)
    return refuse("stages: the operation and its operands do not agree");
  const int64_t batch = out.dimensions()[0], size = sizes.back();
  StageTask<T> first = {operation, s, {}, data<T>(out)};
  int64_t strides[4] = {};
  bool fit = int64_t(out.element_count()) == batch * size;
  for (size_t i = 0; fit && i < args.size(); ++i) {
    const auto buffer = args.get<ffi::AnyBuffer>(i);
    if (!(fit = buffer.has_value() && buffer->element_type() == out.element_type())) break;
    const int64_t count = buffer->element_count();
    fit = count == sizes[i] || count == batch * sizes[i];
    first.operands[i] = data<T>(*buffer), strides[i] = count == sizes[i] ? 0 : sizes[i];
  }
  if (!fit) return refuse("stages: the operands' shapes or types do not agree");
  const size_t scratch = (2 * s.states * s.size + 2 * s.size + s.rows) * sizeof(T);
  const bool worth_threads = batch * sizes[0] > 1'000'000;
  return parallel_for(pool, batch, worth_threads, scratch, [=, &kernels](int64_t b, void* memory) {
    StageTask<T> task = first;
    for (int i = 0; i < 4; ++i) task.operands[i] += b * strides[i];
    task.out += b * size;
    kernels.stages(task, memory);
  });
}

ffi::Future handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                   int32_t simd, int32_t code, int64_t count, int64_t states, int64_t size, int64_t rows) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("stages: this CPU lacks the requested instruction set");
  constexpr int64_t most = 1 << 15;  // so that no product of the sizes overflows
  if (count < 1 || count > most * most || states < 0 || states > size || size > most || rows < 0 ||
      rows > 4 * most || code < kTimes || code > kSolve) {
    return refuse("stages: a size or the operation is out of range");
  }
  const StageShape shape = {count, states, size, rows};
  const auto operation = StageOperation(code);
  if (out->element_type() == ffi::F32) return run(pool, table->f32, operation, shape, args, *out);
  if (out->element_type() == ffi::F64) return run(pool, table->f64, operation, shape, args, *out);
  return refuse("stages: only float32 and float64 are supported");
}

}  // namespace stages

EXPORT_HANDLER(jaxopt_suite_stages, stages::handle,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .RemainingArgs()
                   .Ret<ffi::AnyBuffer>()
                   .Attr<int32_t>("simd")
                   .Attr<int32_t>("operation")
                   .Attr<int64_t>("count")
                   .Attr<int64_t>("states")
                   .Attr<int64_t>("size")
                   .Attr<int64_t>("rows"));

}  // namespace jaxopt_suite
