// Dense linear algebra in double precision, for the QP solver.
//
// Matrices are row-major, with strides that `padded` gives and zeros in the padding, so
// no loop has a ragged end. Nearly all is one operation: adding multiples of rows.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace jaxopt_suite::SIMD_NAMESPACE::linalg {

using V = Vec<double>;
constexpr int kLanes = kWidth<double>;
constexpr int kGroup = 4;    // rows that are updated together
constexpr int kDepth = 64;  // rows that are added to them in one pass

SIMD_INLINE V fused(V a, V b, V c) {
#if SIMD_BYTES == 64
  return _mm512_fmadd_pd(a, b, c);
#elif SIMD_BYTES == 32 && defined(__FMA__)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

SIMD_INLINE double sum(V v) {
  double total = 0;
  SIMD_UNROLL
  for (int w = 0; w < kLanes; ++w) total += v[w];
  return total;
}

SIMD_INLINE int64_t aligned(int64_t index) { return index / kLanes * kLanes; }

template <int kRows, int kVectors>
SIMD_INLINE void add_tile(double* out, int64_t stride, const double* factors,
                          const double* const* rows, int64_t count, int64_t at) {
  V total[kRows][kVectors];
  SIMD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SIMD_UNROLL
    for (int v = 0; v < kVectors; ++v) total[r][v] = load(out + r * stride + at + v * kLanes);
  }
  for (int64_t k = 0; k < count; ++k) {
    V row[kVectors];
    SIMD_UNROLL
    for (int v = 0; v < kVectors; ++v) row[v] = load(rows[k] + at + v * kLanes);
    SIMD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const V factor = splat(factors[k * kRows + r]);
      SIMD_UNROLL
      for (int v = 0; v < kVectors; ++v) total[r][v] = fused(factor, row[v], total[r][v]);
    }
  }
  SIMD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    SIMD_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + r * stride + at + v * kLanes, total[r][v]);
  }
}

template <int kRows, int kVectors>
SIMD_INLINE void add_tiles(double* out, int64_t stride, const double* factors,
                           const double* const* rows, int64_t count, int64_t at, int64_t end) {
  for (; at + kVectors * kLanes <= end; at += kVectors * kLanes) {
    add_tile<kRows, kVectors>(out, stride, factors, rows, count, at);
  }
  if constexpr (kVectors > 1) {
    add_tiles<kRows, (kVectors + 1) / 2>(out, stride, factors, rows, count, at, end);
  }
}

// out[r][begin:end] += sum over k < count of factor(k, r) * from[k][begin:end], for
// kRows rows r. Zero factors are skipped, which is all that sparse data needs.
template <int kRows, class Factor>
SIMD_INLINE void add_rows(double* out, int64_t stride, const double* from, int64_t count,
                          int64_t begin, int64_t end, Factor factor) {
  double factors[kDepth * kRows];
  const double* rows[kDepth];
  for (int64_t k = 0; k < count;) {
    int64_t taken = 0;
    for (; k < count && taken < kDepth; ++k) {
      bool any = false;
      SIMD_UNROLL
      for (int r = 0; r < kRows; ++r) any |= (factors[taken * kRows + r] = factor(k, r)) != 0;
      rows[taken] = from + k * stride;
      taken += any;
    }
    if (taken) add_tiles<kRows, kRows == 1 ? 8 : 3>(out, stride, factors, rows, taken, begin, end);
  }
}

inline void combine(double* out, const double* matrix, int64_t stride, const double* factors,
                    int64_t factor_stride, int64_t count) {
  add_rows<1>(out, stride, matrix, count, 0, stride,
              [=](int64_t k, int) { return factors[k * factor_stride]; });
}

inline void multiply(double* out, const double* matrix, int64_t stride, const double* x,
                     int64_t rows) {
  for (int64_t i = 0; i < rows; i += kGroup) {
    V total[kGroup] = {};
    for (int64_t j = 0; j < stride; j += kLanes) {
      SIMD_UNROLL
      for (int r = 0; r < kGroup; ++r) {
        total[r] = fused(load(matrix + (i + r) * stride + j), load(x + j), total[r]);
      }
    }
    for (int r = 0; r < kGroup && i + r < rows; ++r) out[i + r] = sum(total[r]);
  }
}

inline void add_gram(double* out, int64_t n, const double* matrix, const double* weights,
                     int64_t rows) {
  const int64_t stride = padded(n);
  for (int64_t j = 0; j < n; j += kGroup) {
    add_rows<kGroup>(out + j * stride, stride, matrix, rows, aligned(j), stride,
                     [=](int64_t k, int r) { return weights[k] * matrix[k * stride + j + r]; });
  }
}

// row = (row - sum over the group's earlier rows k of u[k][j] * those rows), from `begin`.
SIMD_INLINE void subtract_group(double* rows, int64_t stride, const double* u,
                                int64_t u_stride, int64_t j, int64_t begin) {
  for (int64_t k = j / kGroup * kGroup; k < j; ++k) {
    const V factor = splat(-u[k * u_stride + j]);
    for (int64_t c = begin; c < stride; c += kLanes) {
      store(rows + j * stride + c,
            fused(factor, load(rows + k * stride + c), load(rows + j * stride + c)));
    }
  }
}

SIMD_INLINE void scale_row(double* row, int64_t begin, int64_t end, double factor) {
  for (int64_t c = begin; c < end; c += kLanes) store(row + c, load(row + c) * factor);
}

inline bool cholesky(double* u, int64_t n, double* inverse, double least, bool mend) {
  const int64_t stride = padded(n);
  for (int64_t j = 0; j < n; ++j) {
    double* row = u + j * stride;
    if (j % kGroup == 0) {
      add_rows<kGroup>(row, stride, u, j, aligned(j), stride,
                       [=](int64_t k, int r) { return -u[k * stride + j + r]; });
    }
    subtract_group(u, stride, u, stride, j, aligned(j));
    double pivot = row[j];
    if (!(pivot > least * inverse[j] && pivot > 0)) {
      if (!mend) return false;
      pivot = max(1e4 * least * inverse[j], -100 * pivot);
    }
    inverse[j] = 1 / __builtin_sqrt(pivot);
    for (int64_t c = aligned(j); c <= j; ++c) row[c] = 0;
    scale_row(row, aligned(j), stride, inverse[j]);
  }
  return true;
}

inline void whiten(const double* u, const double* inverse, int64_t n, double* rows,
                   int64_t stride) {
  const int64_t u_stride = padded(n);
  for (int64_t j = 0; j < n; ++j) {
    if (j % kGroup == 0) {
      add_rows<kGroup>(rows + j * stride, stride, rows, j, 0, stride,
                       [=](int64_t k, int r) { return -u[k * u_stride + j + r]; });
    }
    subtract_group(rows, stride, u, u_stride, j, 0);
    scale_row(rows + j * stride, 0, stride, inverse[j]);
  }
}

// Both solves take kPad unknowns at a time: a small triangle, and a vector update.
inline void solve_lower(const double* u, int64_t stride, const double* inverse, int64_t n,
                        double* x) {
  for (int64_t first = 0; first < n; first += kPad) {
    const int64_t end = min(first + kPad, n);
    double factors[kPad];
    const double* rows[kPad];
    for (int64_t j = first; j < end; ++j) {
      double value = x[j];
      for (int64_t k = first; k < j; ++k) value += factors[k - first] * u[k * stride + j];
      x[j] = value * inverse[j];
      factors[j - first] = -x[j];
      rows[j - first] = u + j * stride;
    }
    if (end < n) add_tiles<1, 4>(x, 0, factors, rows, kPad, end, padded(n));
  }
}

inline void solve_upper(const double* u, int64_t stride, const double* inverse, int64_t n,
                        double* x) {
  const int64_t width = padded(n);
  for (int64_t first = width - kPad; first >= 0; first -= kPad) {
    const int64_t end = min(first + kPad, n);
    V total[kPad] = {};
    for (int64_t c = first + kPad; c < width; c += kLanes) {
      SIMD_UNROLL
      for (int r = 0; r < kPad; ++r) {
        total[r] = fused(load(u + (first + r) * stride + c), load(x + c), total[r]);
      }
    }
    for (int64_t j = end - 1; j >= first; --j) {
      double value = x[j] - sum(total[j - first]);
      for (int64_t k = end - 1; k > j; --k) value -= u[j * stride + k] * x[k];
      x[j] = value * inverse[j];
    }
  }
}

inline void multiply_squares(double* out, const double* matrix, int64_t stride,
                             const double* x, int64_t rows, double* columns) {
  for (int64_t i = 0; i < rows; ++i) {
    const double* row = matrix + i * stride;
    V total = {};
    for (int64_t j = 0; j < stride; j += kLanes) {
      total = fused(load(row + j) * load(row + j), load(x + j), total);
    }
    out[i] = sum(total);
    if (!columns || !(out[i] > 0)) continue;
    const V weight = splat(1 / out[i]);
    for (int64_t j = 0; j < stride; j += kLanes) {
      store(columns + j, fused(load(row + j) * load(row + j), weight, load(columns + j)));
    }
  }
}

SIMD_INLINE V magnitude(V v) { return v < 0 ? -v : v; }

inline void add_magnitudes(double* out, const double* matrix, int64_t stride, const double* x,
                           int64_t rows, const double* y, double* columns) {
  for (int64_t i = 0; i < rows; ++i) {
    const double* row = matrix + i * stride;
    V total = {};
    for (int64_t j = 0; j < stride; j += kLanes) total += magnitude(load(row + j) * load(x + j));
    out[i] += sum(total);
    if (!y || y[i] == 0) continue;
    for (int64_t j = 0; j < stride; j += kLanes) {
      store(columns + j, load(columns + j) + magnitude(load(row + j) * y[i]));
    }
  }
}

inline void rescale(double* matrix, int64_t stride, const double* left, const double* right,
                    int64_t rows) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < stride; j += kLanes) {
      store(matrix + i * stride + j, load(matrix + i * stride + j) * left[i] * load(right + j));
    }
  }
}

}  // namespace jaxopt_suite::SIMD_NAMESPACE::linalg
