// The symbolic analysis of a KKT matrix [P C'; C 0]: all that depends on its pattern alone.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "kernels.h"

namespace jaxopt_suite::qp {

// The columns of a matrix's entries, row by row. None is repeated within a row.
struct Pattern {
  bool operator==(const Pattern& other) const { return starts == other.starts && columns == other.columns; }
  std::vector<int32_t> starts = {0}, columns;
};

// Each edge stands at both of its ends.
struct Graph {
  int32_t size() const { return starts.size() - 1; }
  std::vector<int32_t> starts, neighbours;
  std::vector<int32_t> sources;  // each edge's index among the entries of P, and then of C
};

struct Analysis {
  // A factor with more entries, of 8 bytes each, is not attempted.
  static constexpr double kMostEntries = 4e8;
  bool fits() const { return entries <= kMostEntries; }

  Pattern P, C;
  double entries = 0, products = 0;  // of the factor, and to compute it
  // Unless it fits, these are empty. `Ldl` describes most.
  std::vector<int32_t> order;  // the unknown that each step eliminates
  std::vector<Supernode> nodes;
  std::vector<int32_t> rows, offsets, sources;
  std::vector<Update> updates;
  int32_t longest = 0;  // of the panels' lengths
  // Runs of supernodes for threads to take, each after all that it needs. If threads would
  // not pay, there is one.
  std::vector<std::pair<int32_t, int32_t>> tasks;
};

// Since the library was loaded. Tests read these, to see that work is shared.
inline struct WorkDone {
  std::atomic<int64_t> analyses = 0, derivative_factors = 0;
} work_done;

// The latest results are kept, so a loop, a batch and a derivative share one analysis.
std::shared_ptr<const Analysis> analyse(const Pattern& P, const Pattern& C);

std::vector<int32_t> fill_reducing_order(const Graph& graph);

}  // namespace jaxopt_suite::qp
