// What the XLA handlers share: operand checks, and work spread over XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <memory>
#include <new>
#include <string>
#include <utility>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jaxopt_suite {

namespace ffi = xla::ffi;

inline ffi::Future finished(ffi::Error error = ffi::Error::Success()) {
  ffi::Promise promise;
  ffi::Future future(promise);
  if (error.success()) promise.SetAvailable();
  else promise.SetError(std::move(error));
  return future;
}

inline ffi::Future refuse(std::string message) {
  return finished(ffi::Error::InvalidArgument(std::move(message)));
}

inline bool has(const ffi::AnyBuffer& buffer, ffi::DataType type,
                std::initializer_list<int64_t> shape) {
  const auto found = buffer.dimensions();
  return buffer.element_type() == type &&
         std::equal(found.begin(), found.end(), shape.begin(), shape.end());
}

template <class T>
T* data(const ffi::AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

constexpr int64_t kWidestTile = 64;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The scenarios of a task: whole tiles, and few enough for every thread to get several.
inline int64_t chunk_size(const ffi::ThreadPool& pool, int64_t scenarios) {
  const int64_t wanted = scenarios / (8 * std::max<int64_t>(pool.num_threads(), 1));
  return std::clamp<int64_t>(wanted / kWidestTile, 1, 32) * kWidestTile;
}

// Runs body(task, scratch) for task = 0..tasks-1; each thread has its own scratch.
//
// The caller works too, and never waits: it may itself be one of the pool's threads.
// So `body` can outlive the handler, and must capture by value.
template <class Body>
ffi::Future parallel_for(ffi::ThreadPool& pool, int64_t tasks, bool worth_threads,
                         size_t scratch_bytes, Body body) {
  if (tasks == 0) return finished();
  const int64_t workers = worth_threads ? std::clamp<int64_t>(pool.num_threads(), 1, tasks) : 1;
  ffi::CountDownPromise promise(workers);
  ffi::Future future(promise);
  auto next = std::make_shared<std::atomic<int64_t>>(0);
  auto work = [=]() mutable {
    constexpr std::align_val_t alignment{kScratchAlignment};
    void* scratch = nullptr;
    ffi::Error error = ffi::Error::Success();
    try {
      scratch = operator new(scratch_bytes, alignment);
      for (int64_t task; (task = next->fetch_add(1, std::memory_order_relaxed)) < tasks;) {
        body(task, scratch);
      }
    } catch (const std::bad_alloc&) {
      error = ffi::Error(ffi::ErrorCode::kResourceExhausted,
                         "out of memory, with " + std::to_string(scratch_bytes) + " bytes of scratch");
    }
    operator delete(scratch, alignment);
    promise.CountDown(error);
  };
  for (int64_t w = 1; w < workers; ++w) pool.Schedule(decltype(work)(work));
  work();
  return future;
}

}  // namespace jaxopt_suite

#define EXPORT_HANDLER(symbol, function, ...)                               \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol( \
      XLA_FFI_CallFrame*);                                                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, __VA_ARGS__)
