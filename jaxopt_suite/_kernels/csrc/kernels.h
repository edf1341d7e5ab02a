// The boundary between the XLA handlers and the SIMD code: plain structs and a
// table of function pointers for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxopt_suite {

// Must equal ABI_VERSION in _loader.py. Raise both when a handler's operands change.
constexpr int32_t kAbiVersion = 5;

// Bits of a split's marks, one byte for each position of the tour.
constexpr uint8_t kRouteStart = 1;
constexpr uint8_t kOverloaded = 2;

// A customer's time window, and the times around it. _windows.py has the same.
template <class T>
struct Stop {
  T opens, closes, from_depot, to_next, to_depot, depot_closes, max_duration;
};

// One tour and a run of its scenarios. _split_plan.py defines the plan's arrays.
template <class T>
struct SplitTask {
  int64_t n;
  const int32_t* tour;      // [n], each in 1..n
  const T* cut_cost;        // [n + 1]
  const int32_t* earliest;  // [n], earliest[i] in 0..i
  const T* time_used;       // [n], or null without a duration limit
  const T* time_left;       // [n], likewise
  const Stop<T>* stops;     // [n], or null without time windows
  T capacity;
  T penalty;             // +inf makes the capacity hard
  int64_t max_vehicles;  // 0 for no limit
  int64_t scenarios;
  const void* demands;   // [scenarios, n + 1]
  bool integer_demands;  // int32 in place of T; float32 only
  T* cost;               // [scenarios]
  uint8_t* marks;        // [scenarios, n], or null
};

// A block of out[r, j] = min_i x[r, i] + a[i, j].
template <class T>
struct MinplusTask {
  int64_t rows, depth, columns;
  int64_t stride;  // between rows of a, out and argmin
  const T* x;      // [rows, depth]
  const T* a;
  T* out;
  int32_t* argmin;  // or null
};

// An operand with a row for each scenario or, if the stride is 0, one row for all.
template <class T>
struct Rows {
  const T* data;
  int64_t stride;
};

// The columns of an inventory's settings; `Customer` in _inventory.py describes them.
enum InventorySetting {
  kMaxLevel, kInitialLevel, kHolding, kStockout, kSupplierHolding, kPenalty, kFirstOption,
  kSettings
};
constexpr int kAnyOption = -2;

// A run of scenarios of one customer's inventory.
template <class T>
struct InventoryTask {
  int64_t scenarios, days, options;
  Rows<T> settings;         // [kSettings]
  Rows<T> demands;          // [days]
  Rows<T> detours, slacks;  // [days, options]
  T* cost;                  // [scenarios]
  int32_t* option;          // [scenarios, days], -1 for no visit; or null
};

// A block of rows to put on their simplices.
template <class T>
struct SimplicesTask {
  int64_t rows, columns;
  const T* z;       // [rows, columns]
  const T* floors;  // like z: an entry above its floor is kept. Null is 0 for all
  const T* w;       // [columns]
  const T *totals, *guesses;  // [rows]
  T *peaks, *thresholds;      // [rows]
  T* sums;                    // [columns]
};

template <class T>
struct Kernels {
  size_t (*split_scratch_bytes)(int64_t n, int64_t max_vehicles, bool marks);
  void (*split)(const SplitTask<T>&, void* scratch);
  size_t (*minplus_scratch_bytes)(int64_t rows, int64_t depth, int64_t columns);
  void (*minplus)(const MinplusTask<T>&, void* scratch);
  size_t (*inventory_scratch_bytes)(int64_t days, int64_t options);
  void (*inventory)(const InventoryTask<T>&, void* scratch);
  size_t (*simplices_scratch_bytes)(int64_t columns);
  void (*simplices)(const SimplicesTask<T>&, void* scratch);
};

// The QP solver's vectors and matrices are padded with zeros to multiples of this.
constexpr int64_t kPad = 8;
static constexpr int64_t padded(int64_t n) { return (n + kPad - 1) / kPad * kPad; }

// Consecutive columns of a sparse factor that have the same rows. Its panel is dense, with a
// row for each of those columns. The next supernode's fields end its own.
struct Supernode {
  int32_t first, rows, entries, updates;  // its first column, and where its lists begin
  int64_t values;                         // where its panel begins
};
constexpr int64_t kWidestSupernode = 64;

// The rows of `source` from `begin` to `end` are columns of the supernode that it updates.
struct Update {
  int32_t source, begin, end;
};

// A sparse factorization, in the order of elimination.
struct Ldl {
  const Supernode* nodes;
  const int32_t* rows;  // ascending; a supernode's own columns come first
  const Update* updates;
  const int32_t* offsets;  // in its panel, of each of the matrix's entries off the diagonal
  const double *entries, *diagonal;
  double *values, *inverse;  // the panels, and 1 / D
  int32_t *done, stamp;      // a supernode is factored once its `done` is the stamp
  double least;              // a pivot under this fraction of its terms is raised
};

// One thread's: for each unknown, for the longest panel, and the widest one squared.
struct LdlScratch {
  int32_t *where, *places;
  double* factors;
};

// What the QP solver spends its time in. Matrices are row-major and padded both ways;
// where no stride is given it is padded(n). A factor U of U'U is kept without its
// diagonal, whose inverse is apart.
struct Linalg {
  // out += sum over k < count of factors[k * factor_stride] * matrix[k]
  void (*combine)(double* out, const double* matrix, int64_t stride, const double* factors,
                  int64_t factor_stride, int64_t count);
  // out = matrix x
  void (*multiply)(double* out, const double* matrix, int64_t stride, const double* x,
                   int64_t rows);
  // The upper triangle of out += matrix' diag(weights) matrix
  void (*add_gram)(double* out, int64_t n, const double* matrix, const double* weights,
                   int64_t rows);
  // In place. `inverse` first holds the diagonal; a pivot under `least` times its entry is
  // raised, or gives false.
  bool (*cholesky)(double* u, int64_t n, double* inverse, double least, bool mend);
  // rows = inverse(U') rows
  void (*whiten)(const double* u, const double* inverse, int64_t n, double* rows,
                 int64_t stride);
  // x = inverse(U') x, and x = inverse(U) x
  void (*solve_lower)(const double* u, int64_t stride, const double* inverse, int64_t n,
                      double* x);
  void (*solve_upper)(const double* u, int64_t stride, const double* inverse, int64_t n,
                      double* x);
  // out = S x for the squared entries S; unless null, columns += S' (1 / out)
  void (*multiply_squares)(double* out, const double* matrix, int64_t stride, const double* x,
                           int64_t rows, double* columns);
  // out += |matrix| |x|; unless y is null, columns += |matrix|' |y|
  void (*add_magnitudes)(double* out, const double* matrix, int64_t stride, const double* x,
                         int64_t rows, const double* y, double* columns);
  // matrix = diag(left) matrix diag(right).
  void (*rescale)(double* matrix, int64_t stride, const double* left, const double* right,
                  int64_t rows);
  // Factors a run of supernodes, and waits for those that it needs. False if a pivot was raised.
  bool (*factor_ldl)(const Ldl&, int32_t first, int32_t end, const LdlScratch&);
  // In place. `local` is scratch for the longest panel.
  void (*solve_ldl)(const Ldl&, int32_t nodes, double* x, double* local);
};

struct KernelTable {
  Kernels<float> f32;
  Kernels<double> f64;
  Linalg linalg;
};

constexpr size_t kScratchAlignment = 64;

// The kernels of a level (0 portable, 1 AVX2, 2 AVX-512), or null where this build
// or this CPU lacks it.
const KernelTable* kernel_table(int32_t level);

}  // namespace jaxopt_suite
