// The XLA custom calls of the QP solver. qp/_backend.py describes the operands.
#include <optional>
#include <vector>

#include "handler.h"
#include "qp_kept.h"
#include "qp_linearized.h"
#include "qp_solver.h"

namespace jaxopt_suite::qp {
namespace {

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A buffer whose leading axis is the batch, or 1 if all problems share it.
struct Batched {
  template <class T>
  T* at(int64_t problem) const {
    return data ? static_cast<T*>(data) + problem * stride : nullptr;
  }
  void* data = nullptr;
  int64_t stride = 0;
};

// A dense matrix, or the values, rows and columns of a sparse one.
struct BatchedMatrix {
  template <class T>
  Given<T> at(int64_t problem) const {
    return {values.at<T>(problem), row.at<int32_t>(problem), column.at<int32_t>(problem), count};
  }
  bool shared() const { return values.stride + row.stride + column.stride == 0; }
  Batched values, row, column;
  int64_t count;
};

struct BatchedMatrices {
  bool shared() const { return P.shared() && A.shared() && G.shared(); }
  BatchedMatrix P, A, G;
};

// Checks a call's buffers in order, the operands and then the results.
class Buffers {
 public:
  Buffers(const ffi::RemainingArgs& args, const ffi::RemainingRets& rets) : operands_(args.size()) {
    for (size_t i = 0; i < args.size(); ++i) {
      if (auto buffer = args.get<ffi::AnyBuffer>(i); buffer.has_value()) all_.push_back(*buffer);
    }
    for (size_t i = 0; i < rets.size(); ++i) {
      if (auto buffer = rets.get<ffi::AnyBuffer>(i); buffer.has_value()) all_.push_back(**buffer);
    }
    ok_ = all_.size() == args.size() + rets.size() && args.size() > 4 && rets.size() > 0;
  }

  int64_t operands_left() const { return int64_t(operands_) - int64_t(next_); }
  ffi::DataType real() const { return ok_ ? all_[0].element_type() : ffi::DataType::INVALID; }
  int64_t batch() const { return size(operands_, 0); }
  std::vector<std::string_view> first_operands(size_t count) const {
    std::vector<std::string_view> found;
    for (size_t i = 0; i < count; ++i) found.emplace_back(data<char>(all_[i]), all_[i].size_bytes());
    return found;
  }
  size_t taken() const { return next_; }
  bool all_fit() const { return ok_ && next_ == all_.size(); }

  // Takes P, A and G. Completes the shape from them, and from the rows of the next buffer.
  BatchedMatrices matrices(Shape& shape) {
    const BatchedMatrices found = {matrix(shape.n, shape), matrix(shape.equalities, shape),
                                   matrix(shape.inequalities, shape)};
    ok_ &= shape.n > 0 && shape.equalities >= 0 && shape.inequalities >= 0;
    shape.box = size(next_, 1) > shape.stored();
    return found;
  }

  Batched next(std::initializer_list<int64_t> shape, bool integer = false) {
    if (!(ok_ &= next_ < all_.size())) return {};
    const ffi::AnyBuffer& buffer = all_[next_];
    const auto found = buffer.dimensions();
    ok_ = found.size() > 0 && buffer.element_type() == (integer ? ffi::S32 : real()) &&
          (found[0] == batch() || (found[0] == 1 && next_ < operands_)) &&
          std::equal(found.begin() + 1, found.end(), shape.begin(), shape.end());
    ++next_;
    if (!ok_) return {};
    return {buffer.untyped_data(), found[0] > 1 ? int64_t(buffer.element_count()) / found[0] : 0};
  }

 private:
  BatchedMatrix matrix(int64_t rows, Shape& shape) {
    if (next_ < all_.size() && all_[next_].dimensions().size() == 3)
      return {next({rows, shape.n}), {}, {}, -1};
    const int64_t count = size(next_, 1);
    shape.sparse = true, ok_ &= count < kMostEntries && shape.n + shape.stored() < kMostEntries;
    return {next({count}), next({count}, true), next({count}, true), count};
  }

  static constexpr int64_t kMostEntries = 1 << 28;  // so that 32 bits index the KKT matrix

  int64_t size(size_t index, size_t axis) const {
    const bool exists = index < all_.size() && axis < all_[index].dimensions().size();
    return exists ? all_[index].dimensions()[axis] : 0;
  }

  std::vector<ffi::AnyBuffer> all_;
  size_t operands_, next_ = 0;
  bool ok_;
};

// A lone problem is solved before its handler returns, and may use the other threads.
Helpers helpers_for(ffi::ThreadPool& pool, int64_t batch) {
  if (batch > 1) return {};
  return {std::clamp<int64_t>(pool.num_threads() - 1, 0, 15),
          [&pool](std::function<void()> job) { pool.Schedule(std::move(job)); }};
}

// Runs body(object, problem, whether the object is new) on each problem. A thread keeps its
// object for as long as that returns true.
template <class Object, class Settings, class Body>
ffi::Future over_batch(ffi::ThreadPool& pool, int64_t batch, const Linalg* linalg, Shape shape,
                       const Settings& settings, Body body) {
  const Helpers helpers = helpers_for(pool, batch);
  Arena counter;
  Object(counter, *linalg, shape, settings, helpers);
  const int64_t run = std::clamp<int64_t>(batch / (64 * std::max<int64_t>(pool.num_threads(), 1)), 1, 64);
  const bool worth_threads = batch * (shape.n + 8.0) * (shape.n + shape.rows()) > 10'000;
  std::shared_ptr<WithArena<Object>> own;  // each thread has a copy of the closure
  const auto solve_run = [=, bytes = counter.used()](int64_t task, void*) mutable {
    for (int64_t i = task * run; i < std::min((task + 1) * run, batch); ++i) {
      const bool fresh = !own;
      if (fresh) own = std::make_shared<WithArena<Object>>(bytes, *linalg, shape, settings, helpers);
      if (!body(own->object, i, fresh)) own.reset();
    }
  };
  return parallel_for(pool, ceil_div(batch, run), worth_threads, 0, solve_run);
}

template <class T>
ffi::Future solve_all(ffi::ThreadPool& pool, const Linalg* linalg, Buffers& b, Shape shape,
                      const Settings& settings) {
  const BatchedMatrices matrices = b.matrices(shape);
  const int64_t n = shape.n, m = shape.rows(), stored = shape.stored();
  const Batched lower = b.next({m}), upper = b.next({m}), penalty = b.next({m}), q = b.next({n});
  const Batched start_x = b.next({n}), start_y = b.next({m}), tolerances = b.next({2});
  Batched cost, variables, rows, root, white;
  if (b.operands_left() > 0) {
    cost = b.next({}), variables = b.next({n}), rows = b.next({stored});
    root = b.next({n, n}), white = b.next({n, stored + n});
  }
  const bool complete = b.operands_left() == 0;
  const Batched x = b.next({n}), y = b.next({m}), violation = b.next({m});
  const Batched states = b.next({m}, true), objective = b.next({}), residual = b.next({});
  const Batched weight = b.next({}), status = b.next({}, true), steps = b.next({}, true);
  if (!b.all_fit() || !complete) {
    return refuse("qp: the operands' shapes or types do not agree");
  }
  if (shape.sparse && settings.method == kActiveSet)
    return refuse("qp: the active set needs dense matrices");

  const bool shared = matrices.shared() && root.stride == 0;
  const auto one = [=](Solver<T>& solver, int64_t i, bool fresh) {
    const Task<T> task = {
        matrices.P.at<T>(i), matrices.A.at<T>(i), matrices.G.at<T>(i), q.at<T>(i), lower.at<T>(i),
        upper.at<T>(i), penalty.at<T>(i), start_x.at<T>(i), start_y.at<T>(i), tolerances.at<T>(i),
        cost.at<T>(i), variables.at<T>(i), rows.at<T>(i), root.at<T>(i), white.at<T>(i), x.at<T>(i),
        y.at<T>(i), violation.at<T>(i), states.at<int32_t>(i), objective.at<T>(i), residual.at<T>(i),
        weight.at<T>(i), status.at<int32_t>(i), steps.at<int32_t>(i)};
    if (fresh || !shared) solver.prepare(task);
    return solver.solve(task);
  };
  return over_batch<Solver<T>>(pool, b.batch(), linalg, shape, settings, one);
}

// Solves a sparse system for each right-hand side, with the factor of an earlier call if there is one.
template <class T, class Factor, class Solve>
ffi::Future with_kept_factor(ffi::ThreadPool& pool, int64_t batch, const Linalg* linalg, Shape shape,
                             const Constants& constants, std::vector<std::string_view> key,
                             Factor factor, Solve solve) {
  using System = WithArena<Linearized<T>>;
  const int64_t sizes[] = {shape.n, shape.equalities, shape.inequalities};
  key.insert(key.end(), {bytes_of(linalg), bytes_of(sizes), bytes_of(constants)});
  const auto kept = Kept<System>::of(key);
  const Helpers helpers = helpers_for(pool, batch);
  Arena counter;
  Linearized<T>(counter, *linalg, shape, constants, helpers);
  const int64_t run = ceil_div(batch, 4 * std::max<int64_t>(pool.num_threads(), 1));
  const auto solve_run = [=, bytes = counter.used()](int64_t task, void*) {
    std::unique_ptr<System> own = kept->take();
    for (int64_t i = task * run; i < std::min((task + 1) * run, batch); ++i) {
      if (!own) own = std::make_unique<System>(bytes, *linalg, shape, constants, helpers), factor(own->object, 0);
      own->object.helpers = helpers;
      if (!solve(own->object, i)) own.reset();
    }
    if (!own || !own->object.is_reusable()) return;
    const size_t total = bytes + own->object.bytes();
    kept->put(std::move(own), total);
  };
  return parallel_for(pool, ceil_div(batch, run), true, 0, solve_run);
}

template <class T>
ffi::Future solve_all_kkt(ffi::ThreadPool& pool, const Linalg* linalg, Buffers& b, Shape shape,
                          const Constants& constants) {
  const BatchedMatrices matrices = b.matrices(shape);
  const int64_t n = shape.n, m = shape.rows();
  const Batched delta = b.next({m});
  const size_t of_system = b.taken();
  const Batched f = b.next({n}), g = b.next({m});
  const bool complete = b.operands_left() == 0;
  const Batched x = b.next({n}), y = b.next({m});
  if (!b.all_fit() || !complete) {
    return refuse("qp_kkt: the operands' shapes or types do not agree");
  }

  const bool shared = matrices.shared() && delta.stride == 0;
  const auto factor = [=](Linearized<T>& system, int64_t i) {
    const auto& [P, A, G] = matrices;
    system.factor(P.at<T>(i), A.at<T>(i), G.at<T>(i), delta.at<T>(i));
  };
  const auto solve = [=](Linearized<T>& system, int64_t i) {
    return system.solve(f.at<T>(i), g.at<T>(i), x.at<T>(i), y.at<T>(i));
  };
  if (shared && shape.sparse && b.batch() > 0) {
    return with_kept_factor<T>(pool, b.batch(), linalg, shape, constants, b.first_operands(of_system),
                               factor, solve);
  }
  const auto one = [=](Linearized<T>& system, int64_t i, bool fresh) {
    if (fresh || !shared) factor(system, i);
    return solve(system, i);
  };
  return over_batch<Linearized<T>>(pool, b.batch(), linalg, shape, constants, one);
}

std::optional<Constants> read_constants(const ffi::Dictionary& given) {
  Constants constants;
#define QP_READ(name)                                                              \
  if (auto value = given.get<double>(#name); value.has_value()) constants.name = *value; \
  else return std::nullopt;
  QP_CONSTANTS(QP_READ)
#undef QP_READ
  return constants;
}

ffi::Future handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                   int32_t simd, int64_t n, int64_t equalities, int64_t inequalities,
                   int32_t method, int32_t max_steps, bool exact, bool differentiated,
                   ffi::Dictionary given) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("qp: this CPU lacks the requested instruction set");
  if (method < kActiveSet || method > kAuto) return refuse("qp: the method is out of range");
  const auto constants = read_constants(given);
  if (!constants) return refuse("qp: a constant is missing");
  Buffers buffers(args, rets);
  const Shape shape = {n, equalities, inequalities, false, false};
  const Settings settings = {Method(method), max_steps, exact, differentiated, *constants};
  if (buffers.real() == ffi::F32) return solve_all<float>(pool, &table->linalg, buffers, shape, settings);
  if (buffers.real() == ffi::F64) return solve_all<double>(pool, &table->linalg, buffers, shape, settings);
  return refuse("qp: only float32 and float64 are supported");
}

ffi::Future handle_kkt(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                       int32_t simd, int64_t n, int64_t equalities, int64_t inequalities,
                       ffi::Dictionary given) {
  const KernelTable* table = kernel_table(simd);
  if (!table) return refuse("qp_kkt: this CPU lacks the requested instruction set");
  const auto constants = read_constants(given);
  if (!constants) return refuse("qp_kkt: a constant is missing");
  Buffers b(args, rets);
  const Shape shape = {n, equalities, inequalities, false, false};
  if (b.real() == ffi::F32) return solve_all_kkt<float>(pool, &table->linalg, b, shape, *constants);
  if (b.real() == ffi::F64) return solve_all_kkt<double>(pool, &table->linalg, b, shape, *constants);
  return refuse("qp_kkt: only float32 and float64 are supported");
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void jaxopt_suite_qp_work_done(int64_t* counts) {
  counts[0] = work_done.analyses, counts[1] = work_done.derivative_factors;
}

EXPORT_HANDLER(jaxopt_suite_qp, handle,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .RemainingArgs()
                   .RemainingRets()
                   .Attr<int32_t>("simd")
                   .Attr<int64_t>("n")
                   .Attr<int64_t>("equalities")
                   .Attr<int64_t>("inequalities")
                   .Attr<int32_t>("method")
                   .Attr<int32_t>("max_steps")
                   .Attr<bool>("exact")
                   .Attr<bool>("differentiated")
                   .Attr<ffi::Dictionary>("constants"));

EXPORT_HANDLER(jaxopt_suite_qp_kkt, handle_kkt,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .RemainingArgs()
                   .RemainingRets()
                   .Attr<int32_t>("simd")
                   .Attr<int64_t>("n")
                   .Attr<int64_t>("equalities")
                   .Attr<int64_t>("inequalities")
                   .Attr<ffi::Dictionary>("constants"));

}  // namespace jaxopt_suite::qp
