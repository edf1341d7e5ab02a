// The QP solver's scratch memory, and its vectors.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

#include "kernels.h"

namespace jaxopt_suite::qp {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kEps = std::numeric_limits<double>::epsilon();

// Huge pages spare a large problem most of its page faults. This is only a hint.
inline void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 1 << 21;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(memory) % kPage;
  if (bytes < 2 * kPage) return;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

// Hands out zeroed pieces of memory; without any, it only counts them. Large pieces come as fresh
// pages, so those that are never used cost nothing.
class Arena {
 public:
  Arena() = default;
  explicit Arena(size_t bytes) : memory_(std::calloc(bytes + kScratchAlignment, 1)) {
    if (!memory_) throw std::bad_alloc();
    advise_huge_pages(memory_, bytes);
    used_ = -reinterpret_cast<uintptr_t>(memory_) % kScratchAlignment;
  }
  Arena(const Arena&) = delete;
  ~Arena() { std::free(memory_); }

  template <class T = double>
  T* take(int64_t count) {
    T* piece = memory_ ? reinterpret_cast<T*>(static_cast<char*>(memory_) + used_) : nullptr;
    used_ += (padded(count) * sizeof(T) + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
    return piece;
  }
  size_t used() const { return used_; }

 private:
  void* memory_ = nullptr;
  size_t used_ = 0;
};

// An object with the arena that it was built from.
template <class Object>
struct WithArena {
  template <class... Arguments>
  explicit WithArena(size_t bytes, const Arguments&... arguments)
      : arena(bytes), object(arena, arguments...) {}
  Arena arena;
  Object object;
};

inline double largest(const double* x, int64_t count) {
  double found[4] = {};  // apart, so that none waits for another
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int k = 0; k < 4; ++k) found[k] = std::max(found[k], std::abs(x[i + k]));
  }
  for (; i < count; ++i) found[0] = std::max(found[0], std::abs(x[i]));
  return std::max({found[0], found[1], found[2], found[3]});
}

// The entries of a vector that is orthogonal to nothing in particular.
inline double irregular(int64_t j) {
  const double fraction = (j + 1) * (j + 1) * 0.6180339887498949;
  return fraction - int64_t(fraction) - 0.45;
}

inline double clip(double x, double low, double high) { return std::min(std::max(x, low), high); }
inline double inverse_or_one(double x) { return x > 0 ? 1 / x : 1; }
inline void copy(double* to, const double* from, int64_t count) { std::copy_n(from, count, to); }
inline void zero(double* x, int64_t count) { std::fill_n(x, count, 0.0); }

// Memory whose size depends on a pattern. It is not zeroed.
template <class T>
struct Buffer : std::unique_ptr<T[]> {
  Buffer() = default;
  explicit Buffer(int64_t count) : std::unique_ptr<T[]>(new T[count]) {
    advise_huge_pages(this->get(), count * sizeof(T));
  }
};

}  // namespace jaxopt_suite::qp
