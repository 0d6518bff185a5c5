// Threads that stay awake for a whole step, while their leader runs it.
//
// A step of a few tokens is hundreds of short kernels. An OpenMP region for each costs system calls and two barriers,
// and between the regions the memory bus lies idle. A crew takes its jobs from one word, and between jobs it fetches
// the weights of the next product.
#pragma once

#include <atomic>
#include <thread>

#include "tensor.h"

namespace ce {

class Crew {
 public:
  struct Span {
    const char* start;
    int64_t bytes;
  };
  static inline thread_local Crew* led = nullptr;  // by this thread

  // Runs `step`, which must not throw. OpenMP regions inside it are nested, and so have one thread.
  // `weights` are those that the last step multiplied by, in order, and become those of this one.
  template <class Step>
  static void lead(std::vector<Span>& weights, Step step) {
    Crew crew(weights);
#pragma omp parallel
    if (omp_get_thread_num()) {
      crew.serve(omp_get_thread_num(), omp_get_num_threads());
    } else {
      crew.size_ = omp_get_num_threads();
      led = &crew;
      step();
      led = nullptr;
      crew.state_ += kDismissed;
    }
    weights = std::move(crew.seen_);
  }

  int size() const { return size_; }

  // Runs `job(member)` on the leader, and on each other member that gets there in time.
  template <class Job>
  void run(Job& job) noexcept {
    job_ = [](void* context, int member) { (*static_cast<Job*>(context))(member); };
    context_ = &job;
    state_ += kNextJob + kOpen;
    job(0);
    state_ -= kOpen;
    for (int turn = 0; state_ % kOpen;) relax(turn);
  }

  // The next job reads these weights, each member from the start of its own share.
  void will_read(const void* start, int64_t bytes) {
    seen_.push_back({static_cast<const char*>(start), bytes});
    product_.store(seen_.size(), std::memory_order_relaxed);
  }

 private:
  // The fields of `state_`. Below kOpen it counts the members that are in the job.
  static constexpr uint64_t kOpen = 1 << 16, kDismissed = 1 << 17, kNextJob = 1 << 18;
  static constexpr int64_t kFetchBytes = 384 << 10;  // what a core's L2 cache can spare
  static constexpr int kSpinsBeforeYield = 2000;

  explicit Crew(const std::vector<Span>& expected) : expected_(expected) { seen_.reserve(expected.size()); }

  static void relax(int& turn) {
    if (turn >= kSpinsBeforeYield) return std::this_thread::yield();
    ++turn;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void serve(int member, int members) {
    uint64_t last_job = 0;
    size_t product = -1;
    const char *next = nullptr, *end = nullptr;
    for (int turn = 0;;) {
      uint64_t state = state_;
      if (state & kDismissed) return;
      if (state & kOpen && state / kNextJob != last_job) {
        if ((state = state_++) & kOpen) job_(context_, member);
        --state_;
        last_job = state / kNextJob, turn = 0;
      } else if (const size_t now = product_.load(std::memory_order_relaxed); now != product) {
        // A fetch is only a hint, so a wrong or a stale address does no harm.
        const Span span = (product = now) < expected_.size() ? expected_[product] : Span{};
        next = span.start + span.bytes / members * member;
        end = next + std::min(span.bytes / members, kFetchBytes);
      } else if (next < end) {
        for (int line = 0; line < 16; ++line, next += 64) __builtin_prefetch(next, 0, 2);
      } else {
        relax(turn);
      }
    }
  }

  alignas(64) std::atomic<uint64_t> state_ = 0;
  std::atomic<size_t> product_ = 0;
  void (*job_)(void*, int) = nullptr;
  void* context_ = nullptr;
  const std::vector<Span>& expected_;
  alignas(64) std::vector<Span> seen_;
  int size_ = 1;
};

}  // namespace ce
