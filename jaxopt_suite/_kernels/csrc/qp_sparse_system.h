// The system as the quasi-definite KKT matrix [scale P + diagonal, C'; C, -1 / weights], which
// has an L D L' in any order (Vanderbei, 1995).
#pragma once

#include <atomic>
#include <chrono>
#include <ctime>
#include <functional>
#include <thread>

#include "qp_system.h"

namespace jaxopt_suite::qp {

// Other threads that may lend a hand. A job may start late, or never.
struct Helpers {
  int64_t count = 0;
  std::function<void(std::function<void()>)> start;
};

using Clock = std::chrono::steady_clock;

// Tells whether the calling thread has been kept from running since the watch was made.
class CoreWatch {
 public:
  explicit CoreWatch(bool on) : on_(on) {
    if (on) offset_ = (checked_ = Clock::now()).time_since_epoch() - cpu_time();
  }

  bool lost_its_core() {
    if (!on_ || Clock::now() - checked_ < kSlice) return false;  // the thread's clock is slow to read
    const auto offset = (checked_ = Clock::now()).time_since_epoch() - cpu_time();
    return offset - std::exchange(offset_, offset) > kSlice;
  }

 private:
  static constexpr std::chrono::milliseconds kSlice{1};  // a scheduler's is longer

  static std::chrono::nanoseconds cpu_time() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  const bool on_;
  Clock::time_point checked_;
  std::chrono::nanoseconds offset_{};
};

class SparseSystem final : public System {
 public:
  // Without C, it is the system of P alone.
  SparseSystem(const Linalg& linalg, const Matrix& P, const Matrix* C, const Helpers& helpers)
      : linalg_(linalg), P_(P), C_(C), helpers_(helpers), n_(P.rows()), size_(n_ + (C ? C->rows() : 0)) {}

  // To call when the matrices have been loaded again.
  void forget() { checked_ = false; }

  const Analysis& analysis() {
    static const Pattern no_rows;
    const Pattern &P = P_.pattern(), &C = C_ ? C_->pattern() : no_rows;
    if (!checked_ && !(a_ && a_->P == P && a_->C == C)) a_ = analyse(P, C), values_.reset();
    checked_ = true;
    return *a_;
  }

  bool factor(double scale, const double* diagonal, const double* weights, double least, bool) override {
    const Analysis& a = analysis();
    if (!values_) allocate();
    const int64_t version = P_.version() + (C_ ? C_->version() : 0), of_p = a.P.columns.size();
    for (size_t k = 0; (version != version_ || scale != scale_) && k < a.sources.size(); ++k) {
      entries_[k] =
          a.sources[k] < of_p ? scale * P_.values()[a.sources[k]] : C_->values()[a.sources[k] - of_p];
    }
    version_ = version, scale_ = scale;
    for (int64_t j = 0; j < n_; ++j) diagonal_[steps_[j]] = std::abs(scale * P_.diagonal(j) + diagonal[j]);
    for (int64_t i = 0; i < size_ - n_; ++i) {
      diagonal_[steps_[n_ + i]] = -1 / weights[i];
      deltas_[i] = weights[i] > 0 ? -diagonal_[steps_[n_ + i]] : 0;
    }
    f_.least = least, ++f_.stamp;

    // A helper that starts late finds no task, and touches nothing but `progress`.
    struct Progress {
      std::atomic<int64_t> taken = 0, finished = 0;
      std::atomic<bool> regular = true, contended = false;
    };
    const int64_t tasks = a.tasks.size();
    const auto progress = std::make_shared<Progress>();
    const auto work = [this, progress, tasks](int64_t worker) {
      CoreWatch watch(tasks > 1);
      for (int64_t task; !(worker && progress->contended) && (task = progress->taken++) < tasks;
           ++progress->finished) {
        const auto [first, end] = a_->tasks[task];
        Workspace& own = workspaces_[worker];
        if (!linalg_.factor_ldl(f_, first, end, {own.where.get(), own.places.get(), own.factors.get()}))
          progress->regular = false;
        if (watch.lost_its_core()) progress->contended = true;
      }
    };
    // On a busy machine each wait for another thread costs a time slice, so there the helpers rest.
    const bool alone = Clock::now() < alone_until_;
    for (size_t k = 1; !alone && k < workspaces_.size(); ++k) helpers_.start([work, k] { work(k); });
    work(0);
    CoreWatch watch(progress->finished < tasks);
    while (progress->finished < tasks) std::this_thread::yield();
    if (!alone && (progress->contended || watch.lost_its_core())) alone_until_ = Clock::now() + kRest;
    return progress->regular;
  }

  void solve(double* x, const double* y, double* rows) override {
    const int32_t* of_rows = steps_.data() + n_;
    for (int64_t j = 0; j < n_; ++j) work_[steps_[j]] = x[j];
    for (int64_t i = 0; i < size_ - n_; ++i) work_[of_rows[i]] = y ? y[i] * deltas_[i] : 0;
    linalg_.solve_ldl(f_, a_->nodes.size() - 1, work_.get(), local_.get());
    for (int64_t j = 0; j < n_; ++j) x[j] = work_[steps_[j]];
    for (int64_t i = 0; rows && i < size_ - n_; ++i)
      rows[i] = (work_[of_rows[i]] + (y ? y[i] : 0)) * deltas_[i];
  }

 private:
  static constexpr std::chrono::milliseconds kRest{100};
  Clock::time_point alone_until_;

  struct Workspace {
    Buffer<int32_t> where, places;
    Buffer<double> factors;
  };

  void allocate() {
    const Analysis& a = *a_;
    // Vectors read past a panel's end, and discard those lanes.
    values_ = Buffer<double>(a.nodes.back().values + kPad), local_ = Buffer<double>(a.longest + kPad);
    entries_ = Buffer<double>(a.sources.size()), deltas_ = Buffer<double>(size_ - n_);
    diagonal_ = Buffer<double>(size_), inverse_ = Buffer<double>(size_), work_ = Buffer<double>(size_);
    done_.assign(a.nodes.size(), 0), steps_.resize(size_), version_ = -1;
    for (int64_t k = 0; k < size_; ++k) steps_[a.order[k]] = k;
    workspaces_.resize(std::min<int64_t>(1 + helpers_.count, a.tasks.size()));
    for (Workspace& own : workspaces_) {
      own = {Buffer<int32_t>(size_), Buffer<int32_t>(a.longest),
             Buffer<double>(kWidestSupernode * kWidestSupernode)};
    }
    f_ = {a.nodes.data(),
          a.rows.data(),
          a.updates.data(),
          a.offsets.data(),
          entries_.get(),
          diagonal_.get(),
          values_.get(),
          inverse_.get(),
          done_.data(),
          0,
          0};
  }

  const Linalg& linalg_;
  const Matrix &P_, *C_;
  const Helpers& helpers_;
  const int64_t n_, size_;
  std::shared_ptr<const Analysis> a_;
  bool checked_ = false;  // whether a_ is known to be that of the present pattern
  int64_t version_ = -1;  // of the matrices in entries_
  double scale_ = 0;      // of P there
  Ldl f_ = {};
  Buffer<double> values_, entries_, diagonal_, inverse_, deltas_, work_, local_;
  std::vector<int32_t> done_, steps_;
  std::vector<Workspace> workspaces_;
};

}  // namespace jaxopt_suite::qp
