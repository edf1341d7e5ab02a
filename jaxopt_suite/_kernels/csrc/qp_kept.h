// Keeps the factored objects of the latest linear system from one call to the next.
//
// A derivative in either mode, and each further order, is a call of its own with the same matrix.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace jaxopt_suite::qp {

template <class Object>
class Kept {
 public:
  using Key = std::vector<std::string_view>;  // the bytes of all that determines the system

  // Forgets any other system. Calls that still use it keep it alive.
  static std::shared_ptr<Kept> of(const Key& key) {
    static std::mutex mutex;
    static std::shared_ptr<Kept> latest;
    const std::lock_guard lock(mutex);
    if (!latest || !std::equal(key.begin(), key.end(), latest->key_.begin(), latest->key_.end())) {
      latest = std::make_shared<Kept>();
      latest->key_.assign(key.begin(), key.end());
    }
    return latest;
  }

  // Returns null if each is in use by a thread.
  std::unique_ptr<Object> take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return nullptr;
    auto object = std::move(idle_.back());
    idle_.pop_back();
    return object;
  }

  void put(std::unique_ptr<Object> object, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if ((idle_.size() + 1) * bytes <= kMostBytes) idle_.push_back(std::move(object));
  }

 private:
  static constexpr size_t kMostBytes = 1 << 28;
  std::vector<std::string> key_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Object>> idle_;
};

}  // namespace jaxopt_suite::qp
