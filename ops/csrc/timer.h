// Adds an op's time to the calling thread's totals, if it has asked for them. See timing.py.
#pragma once

#include <chrono>

namespace ce {

class Timer {
 public:
  static inline thread_local double* totals = nullptr;  // seconds and calls, for each op

  explicit Timer(int op) : own_(totals ? totals + 2 * op : nullptr) {
    if (own_) start_ = std::chrono::steady_clock::now();
  }
  ~Timer() {
    if (!own_) return;
    own_[0] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    own_[1] += 1;
  }

 private:
  double* own_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace ce
