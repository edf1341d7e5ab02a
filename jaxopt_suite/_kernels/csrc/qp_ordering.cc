// An order of elimination with little fill: Eigen's approximate minimum degree (Amestoy,
// Davis and Duff, 1996), on what is left without the trees and the dense nodes.
#ifndef WITHOUT_EIGEN
#define EIGEN_MPL2_ONLY
#include <Eigen/OrderingMethods>
#include <Eigen/SparseCore>
#endif
#include <algorithm>
#include <cmath>

#include "qp_analysis.h"

namespace jaxopt_suite::qp {

std::vector<int32_t> fill_reducing_order(const Graph& graph) {
  const int32_t size = graph.size();
  std::vector<int32_t> order, dense, degrees(size), inner;
  order.reserve(size);
  for (int32_t i = 0; i < size; ++i) degrees[i] = graph.starts[i + 1] - graph.starts[i];

  // Minimum degree would visit a dense node's long list at every step. They go last, where
  // their full triangle costs no more than the matrix.
  constexpr int32_t kGone = -1;
  const double edges = graph.neighbours.size();
  const double many = std::max({12 * edges / size, std::sqrt(size) / 2, 32.0});
  for (int32_t i = 0; i < size; ++i) if (degrees[i] > many) dense.push_back(i);
  std::stable_sort(dense.begin(), dense.end(),
                   [&](int32_t a, int32_t b) { return degrees[a] < degrees[b]; });
  dense.erase(dense.begin(), dense.end() - std::min<int64_t>(dense.size(), 2 * std::sqrt(edges)));
  for (const int32_t i : dense) degrees[i] = kGone;

  // A node with one neighbour makes no fill.
  for (int32_t first = 0; first < size; ++first) {
    for (int32_t i = first; i <= first && (degrees[i] == 0 || degrees[i] == 1);) {
      order.push_back(i), degrees[i] = kGone;
      const auto begin = graph.neighbours.begin() + graph.starts[i],
                 end = graph.neighbours.begin() + graph.starts[i + 1];
      const auto other = std::find_if(begin, end, [&](int32_t j) { return degrees[j] != kGone; });
      if (other != end) --degrees[i = *other];
    }
  }

  std::vector<int32_t> label(size, kGone), starts = {0}, indices;
  for (int32_t i = 0; i < size; ++i) {
    if (degrees[i] == kGone) continue;
    const auto begin = graph.neighbours.begin() + graph.starts[i],
               end = graph.neighbours.begin() + graph.starts[i + 1];
    if (std::all_of(begin, end, [&](int32_t j) { return degrees[j] == kGone; })) order.push_back(i);
    else label[i] = inner.size(), inner.push_back(i);
  }
  for (const int32_t i : inner) {
    for (int32_t k = graph.starts[i]; k < graph.starts[i + 1]; ++k) {
      if (label[graph.neighbours[k]] > label[i]) indices.push_back(label[graph.neighbours[k]]);
    }
    indices.push_back(label[i]), starts.push_back(indices.size());
  }
#ifdef WITHOUT_EIGEN
  order.insert(order.end(), inner.begin(), inner.end());
#else
  if (!inner.empty()) {
    using Sparse = Eigen::SparseMatrix<int8_t, Eigen::ColMajor, int32_t>;
    const std::vector<int8_t> ones(indices.size(), 1);
    const Eigen::Map<const Sparse> lower(inner.size(), inner.size(), indices.size(), starts.data(),
                                         indices.data(), ones.data());
    Eigen::PermutationMatrix<Eigen::Dynamic, Eigen::Dynamic, int32_t> found;
    Eigen::AMDOrdering<int32_t>()(lower.selfadjointView<Eigen::Lower>(), found);
    for (size_t k = 0; k < inner.size(); ++k) order.push_back(inner[found.indices()[k]]);
  }
#endif
  order.insert(order.end(), dense.begin(), dense.end());
  return order;
}

}  // namespace jaxopt_suite::qp
