// Products and Riccati's recursion on the stages of a control problem. control/_stage_algebra.py
// has the mathematics. The matrices are small, row-major and not padded.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace jaxopt_suite::SIMD_NAMESPACE::stages {

// A row is covered by whole vectors, and then by at most one of each smaller size.
template <class T, int kBytes>
struct Piece {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
struct Piece<T, sizeof(T)> {
  using type = T;
};

template <class V, class T>
SIMD_INLINE V read(const T* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T, class V>
SIMD_INLINE T add_products(V total, const T* a, const T* b, int64_t n) {
  constexpr int lanes = sizeof(V) / sizeof(T);
  for (; n >= lanes; n -= lanes, a += lanes, b += lanes) total += read<V>(a) * read<V>(b);
  if constexpr (lanes == 1) {
    return total;
  } else {
    typename Piece<T, sizeof(V) / 2>::type halves[2];
    __builtin_memcpy(halves, &total, sizeof total);
    return add_products(halves[0] + halves[1], a, b, n);
  }
}

template <class T>
SIMD_INLINE T dot(const T* a, const T* b, int64_t n) {
  using V = typename Piece<T, SIMD_BYTES>::type;
  const V zero = {};
  return add_products(zero, a, b, n);
}

// Rows of a matrix, each with a factor.
template <class T>
struct Terms {
  const T* rows;
  int64_t stride;
  const T* factors;
  int64_t factor_stride, count;
};

// out = start + the sum of the terms, on the columns from `at` to n. A null start is 0.
template <class T, int kBytes = SIMD_BYTES>
SIMD_INLINE void combine(T* out, const T* start, const Terms<T>& terms, int64_t n, int64_t at = 0) {
  using V = typename Piece<T, kBytes>::type;
  constexpr int lanes = kBytes / sizeof(T);
  for (; at + lanes <= n; at += lanes) {
    V total = start ? read<V>(start + at) : V{};
    for (int64_t k = 0; k < terms.count; ++k)
      total += terms.factors[k * terms.factor_stride] * read<V>(terms.rows + k * terms.stride + at);
    __builtin_memcpy(out + at, &total, sizeof total);
  }
  if constexpr (lanes > 1) combine<T, kBytes / 2>(out, start, terms, n, at);
}

template <class T>
void times(T* out, const T* matrices, const T* x, int64_t count, int64_t rows, int64_t n) {
  for (int64_t k = 0; k < count; ++k, x += n) {
    for (int64_t i = 0; i < rows; ++i, matrices += n) *out++ = dot(matrices, x, n);
  }
}

template <class T>
void transposed_times(T* out, const T* start, const T* matrices, const T* y, int64_t count,
                      int64_t rows, int64_t n) {
  for (int64_t k = 0; k < count; ++k) {
    combine(out + k * n, start ? start + k * n : nullptr,
            {matrices + k * rows * n, n, y + k * rows, 1, rows}, n);
  }
}

template <class T>
void jvp(const StageShape& s, const T* F, const T* G, T link, const T* z, T* out) {
  times(out, F, z, s.count - 1, s.states, s.size);
  for (int64_t k = 1; k < s.count; ++k) {
    for (int64_t i = 0; i < s.states; ++i) *out++ += link * z[k * s.size + i];
  }
  times(out, G, z, s.count, s.rows, s.size);
}

template <class T>
void vjp(const StageShape& s, const T* F, const T* G, T link, const T* y, T* out) {
  transposed_times<T>(out, nullptr, G, y + (s.count - 1) * s.states, s.count, s.rows, s.size);
  transposed_times(out, out, F, y, s.count - 1, s.states, s.size);
  for (int64_t k = 1; k < s.count; ++k) {
    for (int64_t i = 0; i < s.states; ++i) out[k * s.size + i] += link * *y++;
  }
}

template <class T>
void regularize(const StageShape& s, const T* H, const T* G, const T* shift, const T* weights,
                T* out, T* factors) {
  const int64_t n = s.size;
  for (int64_t k = 0; k < s.count; ++k, G += s.rows * n, weights += s.rows) {
    for (int64_t j = 0; j < n; ++j, out += n, H += n) {
      for (int64_t i = 0; i < s.rows; ++i) factors[i] = weights[i] * G[i * n + j];
      combine(out, H, {G, n, factors, 1, s.rows}, n);
      out[j] += *shift++;
    }
  }
}

template <class T>
void factor(const StageShape& s, const T* H, const T* F, T* out, T* scratch) {
  const int64_t n = s.size, m = s.states, last = s.count - 1;
  T *cost = scratch, *product = cost + m * m, *row = product + m * n;
  __builtin_memcpy(out + last * n * n, H + last * n * n, n * n * sizeof(T));
  for (int64_t k = last - 1; k >= 0; --k) {
    T* matrix = out + k * n * n;
    const T *following = matrix + n * n, *step = F + k * m * n;
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j <= i; ++j)
        cost[i * m + j] = cost[j * m + i] = (following[i * n + j] + following[j * n + i]) / 2;
    }
    for (int64_t i = 0; i < m; ++i) combine<T>(product + i * n, nullptr, {step, n, cost + i * m, 1, m}, n);
    for (int64_t j = 0; j < n; ++j) combine(matrix + j * n, H + (k * n + j) * n, {product, n, step + j, n, m}, n);
    for (int64_t p = m; p < n; ++p) {  // the sweep operator
      const T inverse = matrix[p * n + p] > 0 ? 1 / matrix[p * n + p] : kNan<T>;
      __builtin_memcpy(row, matrix + p * n, n * sizeof(T));
      row[p] = -1;
      for (int64_t i = 0; i < n; ++i) {
        const T weight = -row[i] * inverse;
        combine(matrix + i * n, i == p ? nullptr : matrix + i * n, {row, n, &weight, 1, 1}, n);
        matrix[i * n + p] = -weight;
      }
    }
  }
}

template <class T>
void solve(const StageShape& s, const T* factors, const T* F, const T* g, const T* c, T* z, T* scratch) {
  const int64_t n = s.size, m = s.states, last = s.count - 1;
  T *costates = z + s.count * n, *v = scratch, *h = v + m, *of_u = h + n;
  // Backwards, z takes the slope of each cost-to-go and the offset of each input, negated.
  for (int64_t j = 0; j < n; ++j) z[last * n + j] = j < m ? g[last * n + j] : 0;
  for (int64_t k = last - 1; k >= 0; --k) {
    combine(v, z + (k + 1) * n, {factors + (k + 1) * n * n, n, c + k * m, 1, m}, m);
    combine(h, g + k * n, {F + k * m * n, n, v, 1, m}, n);
    for (int64_t j = m; j < n; ++j) of_u[j - m] = -h[j], h[j] = 0;
    combine(z + k * n, h, {factors + (k * n + m) * n, n, of_u, 1, n - m}, n);
  }
  for (int64_t i = 0; i < m; ++i) z[i] = 0;
  for (int64_t k = 0; k < last; ++k, z += n) {
    const T* matrix = factors + k * n * n;
    for (int64_t j = m; j < n; ++j) z[j] = -z[j] - dot(matrix + j * n, z, m);
    for (int64_t i = 0; i < m; ++i) v[i] = dot(F + (k * m + i) * n, z, n) + c[k * m + i];
    combine(costates + k * m, z + n, {matrix + n * n, n, v, 1, m}, m);
    for (int64_t i = 0; i < m; ++i) z[n + i] = v[i];
  }
}

template <class T>
void run(const StageTask<T>& task, void* memory) {
  const StageShape& s = task.shape;
  const auto& [a, b, c, d] = task.operands;
  T *out = task.out, *scratch = static_cast<T*>(memory);
  switch (task.operation) {
    case kTimes: return times(out, a, b, s.count, s.rows, s.size);
    case kTransposedTimes: return transposed_times<T>(out, nullptr, a, b, s.count, s.rows, s.size);
    case kJvp: return jvp(s, a, b, *c, d, out);
    case kVjp: return vjp(s, a, b, *c, d, out);
    case kRegularize: return regularize(s, a, b, c, d, out, scratch);
    case kFactor: return factor(s, a, b, out, scratch);
    case kSolve: return solve(s, a, b, c, d, out, scratch);
  }
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE::stages
