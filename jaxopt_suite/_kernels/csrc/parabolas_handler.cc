// out[i] = min_j c (i - j)^2 + in[j] along one axis of a grid, in linear time.
//
// The minimisers are the vertices of the lower convex hull of (j, in[j] + c j^2). The
// work is all branches, so there is one version for every instruction set.
#include <limits>

#include "handler.h"

namespace jaxopt_suite {
namespace parabolas {

// Neighbouring lines are copied together, so that a cache line is read only once.
constexpr int64_t kLines = 16;

// Replaces the values by their minima, and the labels by those of the minimisers. Ties
// go to the lowest j. +inf takes no part, and a NaN or -inf makes the whole line NaN.
template <class T>
void lower_envelope(T* values, int32_t* labels, int64_t n, double c, double* scratch) {
  constexpr double inf = std::numeric_limits<double>::infinity();
  double *place = scratch, *height = scratch + n, *label = scratch + 2 * n;
  int64_t size = 0;
  bool valid = c >= 0 && c < inf;
  for (int64_t j = 0; j < n; ++j) {
    const double q = j, h = values[j];
    valid &= h > -inf;
    if (!(h < inf)) continue;
    for (; size > 1; --size) {
      const double o = place[size - 2], p = place[size - 1], top = height[size - 1];
      const double bend = c * (q - o) * (p - o) * (q - p);
      if ((top - height[size - 2]) * (q - p) - (h - top) * (p - o) < bend) break;
    }
    place[size] = q, height[size] = h, label[size] = labels[j], ++size;
  }
  if (!valid || size == 0) {
    std::fill_n(values, n, valid ? T(inf) : std::numeric_limits<T>::quiet_NaN());
    return;
  }
  for (int64_t i = 0, k = 0; i < n; ++i) {
    auto at = [&](int64_t v) { return c * (i - place[v]) * (i - place[v]) + height[v]; };
    double best = at(k);
    for (double next; k + 1 < size && (next = at(k + 1)) < best; ++k) best = next;
    values[i] = T(best), labels[i] = int32_t(label[k]);
  }
}

template <class T>
ffi::Future run(ffi::ThreadPool& pool, ffi::AnyBuffer values, ffi::AnyBuffer labels,
                ffi::AnyBuffer curvature, ffi::AnyBuffer out, ffi::AnyBuffer out_labels) {
  const auto shape = out.dimensions();
  if (shape.size() != 4) return refuse("parabolas: the result must have four axes");
  const int64_t batch = shape[0], outer = shape[1], n = shape[2], inner = shape[3];
  const auto type = out.element_type();
  const bool own_values = has(values, type, {batch, outer, n, inner});
  const bool own_labels = has(labels, ffi::S32, {batch, outer, n, inner});
  const bool own_curvature = has(curvature, type, {batch});
  if (!(own_values || has(values, type, {1, outer, n, inner})) ||
      !(own_labels || has(labels, ffi::S32, {1, outer, n, inner})) ||
      !(own_curvature || has(curvature, type, {1})) ||
      !has(out_labels, ffi::S32, {batch, outer, n, inner})) {
    return refuse("parabolas: the operands' shapes or types do not agree");
  }
  const int64_t grid = outer * n * inner, lines = outer * inner;
  const int64_t blocks = ceil_div(lines, kLines), most = std::min(kLines, lines);
  if (grid == 0) return finished();
  const T *from = data<T>(values), *c = data<T>(curvature);
  const int32_t* from_labels = data<int32_t>(labels);
  T* to = data<T>(out);
  int32_t* to_labels = data<int32_t>(out_labels);
  // Lines whose distance is a power of two would evict each other from the cache.
  const int64_t pitch = n + 16;
  return parallel_for(
      pool, batch * blocks, batch * grid > 30'000,
      3 * n * sizeof(double) + most * pitch * (sizeof(T) + sizeof(int32_t)),
      [=](int64_t task, void* scratch) {
        const int64_t b = task / blocks, first = task % blocks * kLines;
        const int64_t count = std::min(kLines, lines - first);
        auto* hull = static_cast<double*>(scratch);
        auto* v = reinterpret_cast<T*>(hull + 3 * n);
        auto* l = reinterpret_cast<int32_t*>(v + most * pitch);
        int64_t start[kLines];
        for (int64_t r = 0; r < count; ++r) {
          start[r] = (first + r) / inner * n * inner + (first + r) % inner;
        }
        auto each = [&](auto copy) {
          if (inner == 1) {
            for (int64_t r = 0; r < count; ++r)
              for (int64_t j = 0; j < n; ++j) copy(r * pitch + j, start[r] + j);
          } else {
            for (int64_t j = 0; j < n; ++j)
              for (int64_t r = 0; r < count; ++r) copy(r * pitch + j, start[r] + j * inner);
          }
        };
        const T* in = from + own_values * b * grid;
        const int32_t* in_labels = from_labels + own_labels * b * grid;
        each([&](int64_t near, int64_t far) { v[near] = in[far], l[near] = in_labels[far]; });
        for (int64_t r = 0; r < count; ++r) {
          lower_envelope(v + r * pitch, l + r * pitch, n, c[own_curvature * b], hull);
        }
        each([&](int64_t near, int64_t far) {
          to[b * grid + far] = v[near], to_labels[b * grid + far] = l[near];
        });
      });
}

ffi::Future handle(ffi::ThreadPool pool, ffi::AnyBuffer values, ffi::AnyBuffer labels,
                   ffi::AnyBuffer curvature, ffi::Result<ffi::AnyBuffer> out,
                   ffi::Result<ffi::AnyBuffer> out_labels, int32_t /*simd*/) {
  const auto type = out->element_type();
  if (type == ffi::F32) return run<float>(pool, values, labels, curvature, *out, *out_labels);
  if (type == ffi::F64) return run<double>(pool, values, labels, curvature, *out, *out_labels);
  return refuse("parabolas: only float32 and float64 are supported");
}

}  // namespace parabolas

EXPORT_HANDLER(jaxopt_suite_parabolas, parabolas::handle,
               ffi::Ffi::Bind()
                   .Ctx<ffi::ThreadPool>()
                   .Arg<ffi::AnyBuffer>()  // values
                   .Arg<ffi::AnyBuffer>()  // labels
                   .Arg<ffi::AnyBuffer>()  // c
                   .Ret<ffi::AnyBuffer>()  // minima
                   .Ret<ffi::AnyBuffer>()  // the minimisers' labels
                   .Attr<int32_t>("simd"));

}  // namespace jaxopt_suite
