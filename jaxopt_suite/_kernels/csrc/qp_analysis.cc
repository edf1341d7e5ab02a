// From a pattern to the supernodes of its factor, and the tasks of its factorization.
#include "qp_analysis.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <numeric>
#include <utility>

namespace jaxopt_suite::qp {
namespace {

using Indices = std::vector<int32_t>;
constexpr int32_t kNone = -1;

// Each unknown's neighbours, where the variables come before the rows of C.
Graph kkt_graph(const Pattern& P, const Pattern& C) {
  const int32_t n = P.starts.size() - 1, m = C.starts.size() - 1;
  const auto each_edge = [&](auto visit) {
    for (int32_t i = 0; i < n; ++i) {
      for (int32_t k = P.starts[i]; k < P.starts[i + 1]; ++k)
        if (P.columns[k] != i) visit(i, P.columns[k], k);
    }
    for (int32_t i = 0, first = P.columns.size(); i < m; ++i) {
      for (int32_t k = C.starts[i]; k < C.starts[i + 1]; ++k) {
        visit(n + i, C.columns[k], first + k), visit(C.columns[k], n + i, first + k);
      }
    }
  };
  Graph graph;
  graph.starts.assign(n + m + 2, 0);
  each_edge([&](int32_t i, int32_t, int32_t) { ++graph.starts[i + 2]; });
  std::partial_sum(graph.starts.begin(), graph.starts.end(), graph.starts.begin());
  graph.neighbours.resize(graph.starts.back()), graph.sources.resize(graph.starts.back());
  each_edge([&](int32_t i, int32_t j, int32_t source) {
    const int32_t at = graph.starts[i + 1]++;
    graph.neighbours[at] = j, graph.sources[at] = source;
  });
  graph.starts.pop_back();
  return graph;
}

// The elimination tree of an order, whose steps are renumbered so that each subtree is a run.
struct Tree {
  Tree(const Graph& graph, Indices given)
      : graph(graph), size(graph.size()), order(size), step(size), parent(size, kNone), first(size) {
    for (int32_t k = 0; k < size; ++k) step[given[k]] = k;
    Indices above(size, kNone), ancestor(size, kNone), count(size, 1), label(size);
    for (int32_t k = 0; k < size; ++k) {  // Liu (1990)
      for (int32_t e = graph.starts[given[k]]; e < graph.starts[given[k] + 1]; ++e) {
        for (int32_t j = step[graph.neighbours[e]], next; j != kNone && j < k; j = next) {
          next = ancestor[j], ancestor[j] = k;
          if (next == kNone) above[j] = k, count[k] += count[j];
        }
      }
    }
    // From the top, each node takes the last free place in its parent's run.
    Indices& free = ancestor;
    for (int32_t k = size - 1, of_roots = size - 1; k >= 0; --k) {
      int32_t& last = above[k] == kNone ? of_roots : free[above[k]];
      const int32_t own = label[k] = last;
      last -= count[k], free[k] = own - 1;
      order[own] = given[k], step[given[k]] = own, first[own] = own - count[k] + 1;
      if (above[k] != kNone) parent[own] = label[above[k]];
    }
  }

  // Calls visit(the neighbour's step, the edge's source).
  template <class Visit>
  void each_neighbour(int32_t k, Visit visit) const {
    for (int32_t e = graph.starts[order[k]]; e < graph.starts[order[k] + 1]; ++e)
      visit(step[graph.neighbours[e]], graph.sources[e]);
  }

  // The entries in each column of L, by Gilbert, Ng and Peyton (1994): a row's subtree adds 1
  // at each of its leaves, and takes 1 off where two of their paths meet and above its root.
  Indices column_counts() const {
    Indices counts(size), last_leaf(size, kNone), merged(size);
    std::iota(merged.begin(), merged.end(), 0);
    for (int32_t j = 0; j < size; ++j) {
      counts[j] += first[j] == j;
      each_neighbour(j, [&](int32_t i, int32_t) {
        if (i < j) return;
        int32_t meeting = std::exchange(last_leaf[i], j);
        if (meeting >= first[j]) return;
        ++counts[j];
        if (meeting == kNone) return;
        while (merged[meeting] != meeting) meeting = merged[meeting] = merged[merged[meeting]];
        --counts[meeting];
      });
      if (parent[j] != kNone) merged[j] = parent[j], counts[parent[j]] += counts[j] - 1;
    }
    return counts;
  }

  const Graph& graph;
  const int32_t size;
  Indices order, step, parent, first;  // `first` is the first step of a subtree
};

// Joins chains of columns, if that stores few zeros. Returns each step's supernode.
Indices find_supernodes(const Tree& tree, const Indices& counts, Analysis& a) {
  constexpr int32_t kLeastLength = 6;  // for vectors to pay
  Indices node_of(tree.size);
  a.nodes.reserve(tree.size + 1);
  Supernode node = {};
  for (int32_t j = 0; j < tree.size; node.first = j) {
    int64_t width = 1, length = counts[j], zeros = 0;
    for (node_of[j++] = a.nodes.size(); j < tree.size && tree.parent[j - 1] == j;
         node_of[j++] = a.nodes.size()) {
      const int64_t longer = width + counts[j], added = width * (longer - length);
      const int64_t stored = (width + 1) * longer - width * (width + 1) / 2;
      const bool few = added == 0 || zeros + added <= (width < 8 ? 0.3 : 0.1) * stored;
      if (!few || longer < kLeastLength || width == kWidestSupernode) break;
      ++width, length = longer, zeros += added;
    }
    a.nodes.push_back(node);
    node.rows += length, node.values += width * length, a.longest = std::max<int32_t>(a.longest, length);
  }
  a.nodes.push_back(node), a.nodes.shrink_to_fit();
  return node_of;
}

// Lists each supernode's rows, and where the matrix's entries go in its panel.
void find_rows(const Tree& tree, const Indices& node_of, Analysis& a) {
  const int32_t nodes = a.nodes.size() - 1;
  Indices filled(nodes), next_entry(nodes), above(nodes), seen(nodes, kNone);
  a.rows.resize(a.nodes.back().rows);
  for (int32_t s = 0; s < nodes; ++s) {
    const int32_t first = a.nodes[s].first, end = a.nodes[s + 1].first;
    int32_t count = next_entry[s] = a.nodes[s].entries;
    for (int32_t j = first; j < end; ++j) {
      a.rows[a.nodes[s].rows + filled[s]++] = j;
      tree.each_neighbour(j, [&](int32_t i, int32_t) { count += i > j; });
    }
    a.nodes[s + 1].entries = count,
                above[s] = tree.parent[end - 1] == kNone ? kNone : node_of[tree.parent[end - 1]];
  }
  a.offsets.resize(a.nodes.back().entries), a.sources.resize(a.offsets.size());
  for (int32_t i = 0; i < tree.size; ++i) {
    seen[node_of[i]] = i;
    tree.each_neighbour(i, [&](int32_t j, int32_t source) {
      if (j > i) return;
      const int32_t own = node_of[j];
      for (int32_t s = own; seen[s] != i; s = above[s])
        seen[s] = i, a.rows[a.nodes[s].rows + filled[s]++] = i;
      const Supernode& node = a.nodes[own];
      const int32_t position = own == node_of[i] ? i - node.first : filled[own] - 1, at = next_entry[own]++;
      a.offsets[at] = (j - node.first) * (a.nodes[own + 1].rows - node.rows) + position,
      a.sources[at] = source;
    });
  }
}

void find_updates(const Indices& node_of, Analysis& a) {
  const int32_t nodes = a.nodes.size() - 1;
  const auto each = [&](auto visit) {
    for (int32_t s = 0; s < nodes; ++s) {
      const int32_t *rows = a.rows.data() + a.nodes[s].rows, length = a.nodes[s + 1].rows - a.nodes[s].rows;
      for (int32_t begin = a.nodes[s + 1].first - a.nodes[s].first, end; begin < length; begin = end) {
        const int32_t target = node_of[rows[begin]], limit = a.nodes[target + 1].first;
        for (end = begin + 1; end < length && rows[end] < limit;) ++end;
        visit(target, Update{s, begin, end});
      }
    }
  };
  Indices next(nodes + 1);
  each([&](int32_t target, Update) { ++next[target + 1]; });
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int32_t s = 0; s <= nodes; ++s) a.nodes[s].updates = next[s];
  a.updates.resize(next.back());
  each([&](int32_t target, Update update) { a.updates[next[target]++] = update; });
}

// Small subtrees come first, and then the supernodes above them, which overlap as a pipeline.
void find_tasks(const Tree& tree, const Indices& node_of, Analysis& a) {
  // Costs are in nanoseconds, roughly.
  constexpr double kOfProduct = 0.06, kOfEntry = 1, kOfUpdate = 15, kLeastForThreads = 4e5,
                   kLeastTask = 1e4;
  const int32_t nodes = a.nodes.size() - 1;
  const auto cost = [&](int32_t s, double begin, double end) {
    const double depth = a.nodes[s + 1].first - a.nodes[s].first,
                 length = a.nodes[s + 1].rows - a.nodes[s].rows;
    return kOfUpdate + (end - begin) * (length - (begin + end) / 2) * (kOfEntry + kOfProduct * depth);
  };
  std::vector<double> before(nodes + 1), finish(nodes);  // the latter with unlimited threads
  for (int32_t s = 0; s < nodes; ++s) {
    double work = cost(s, 0, a.nodes[s + 1].first - a.nodes[s].first), time = 0;
    const double own = work;
    for (int32_t u = a.nodes[s].updates; u < a.nodes[s + 1].updates; ++u) {
      const auto [source, begin, end] = a.updates[u];
      const double added = cost(source, begin, end);
      work += added, time = std::max(time, finish[source]) + added;
    }
    finish[s] = time + own, before[s + 1] = before[s] + work;
  }
  const double total = before.back(), small = total / 32;
  if (total < kLeastForThreads || *std::max_element(finish.begin(), finish.end()) > 0.7 * total) {
    a.tasks = {{0, nodes}};
    return;
  }
  const auto is_low = [&](int32_t s) {
    return before[s + 1] - before[node_of[tree.first[a.nodes[s + 1].first - 1]]] <= small;
  };
  const auto ends_subtree = [&](int32_t s) {
    const int32_t parent = tree.parent[a.nodes[s + 1].first - 1];
    return parent == kNone || !is_low(node_of[parent]);
  };
  for (const bool low : {true, false}) {
    for (int32_t s = 0; s < nodes; ++s) {
      if (is_low(s) != low) continue;
      const bool joins = !a.tasks.empty() && a.tasks.back().second == s && is_low(s - 1) == low &&
                         (before[s] - before[a.tasks.back().first] < (low ? small : kLeastTask) ||
                          (low && !ends_subtree(s - 1)));
      if (joins) ++a.tasks.back().second;
      else a.tasks.emplace_back(s, s + 1);
    }
  }
}

std::shared_ptr<const Analysis> analyse_afresh(const Pattern& P, const Pattern& C) {
  auto a = std::make_shared<Analysis>();
  a->P = P, a->C = C, ++work_done.analyses;
  const Graph graph = kkt_graph(P, C);
  const Tree tree(graph, fill_reducing_order(graph));
  const Indices counts = tree.column_counts();
  for (const double count : counts) a->entries += count, a->products += count * count / 2;
  if (!a->fits()) return a;
  const Indices node_of = find_supernodes(tree, counts, *a);
  find_rows(tree, node_of, *a), find_updates(node_of, *a), find_tasks(tree, node_of, *a);
  a->order = tree.order;
  return a;
}

size_t bytes(const Analysis& a) {
  return 12 * (a.P.columns.size() + a.C.columns.size() + a.updates.size()) + 4 * a.rows.size() +
         40 * a.order.size();
}

}  // namespace

std::shared_ptr<const Analysis> analyse(const Pattern& P, const Pattern& C) {
  constexpr size_t kMostKept = 1024, kMostBytes = 1 << 27;  // the latest is kept in any case
  static std::mutex mutex;
  static std::list<std::shared_ptr<const Analysis>> kept;
  const auto recall = [&] {
    const auto at =
        std::find_if(kept.begin(), kept.end(), [&](const auto& a) { return a->P == P && a->C == C; });
    if (at == kept.end()) return false;
    kept.splice(kept.begin(), kept, at);
    return true;
  };
  std::unique_lock lock(mutex);
  if (recall()) return kept.front();
  lock.unlock();
  auto found = analyse_afresh(P, C);
  lock.lock();
  if (!recall()) kept.push_front(std::move(found));
  size_t count = 1, total = bytes(*kept.front());
  for (auto at = std::next(kept.begin());
       at != kept.end() && count < kMostKept && (total += bytes(**at)) <= kMostBytes; ++at)
    ++count;
  kept.resize(count);
  return kept.front();
}

}  // namespace jaxopt_suite::qp
