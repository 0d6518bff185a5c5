// A pool of threads that spin for a whole step, while the leader thread runs it.
//
// A step of a few tokens is hundreds of short kernels. An OpenMP region for each costs system calls and two barriers,
// and between the regions the memory bus lies idle. The pool polls one atomic word for jobs, and between jobs it
// prefetches the weights of the next matmul.
#pragma once

#include <omp.h>

#include <atomic>
#include <thread>

#include "tensor.h"

namespace ce {

class SpinThreadPool {
 public:
  struct Span {
    const char* start;
    int64_t bytes;
  };
  static inline thread_local SpinThreadPool* current = nullptr;  // the pool that this thread leads

  // Runs `step`, which must not throw. OpenMP regions inside it are nested, and have one thread.
  // `weights` are those that the last step multiplied by, in order, and become those of this one.
  template <class Step>
  static void lead(std::vector<Span>& weights, Step step) {
    SpinThreadPool pool(weights);
    auto take_part = [&](int worker, int workers) {
      if (worker) return pool.serve(worker, workers);
      pool.size_ = workers;
      current = &pool;
      step();
      current = nullptr;
      pool.state_ += kStop;
    };
#pragma omp parallel
    take_part(omp_get_thread_num(), omp_get_num_threads());
    weights = std::move(pool.seen_);
  }

  int size() const { return size_; }

  // Runs `job(worker)` on the leader, and on each other worker that gets there in time.
  template <class Job>
  void run(Job& job) noexcept {
    job_ = [](void* context, int worker) { (*static_cast<Job*>(context))(worker); };
    context_ = &job;
    state_ += kNextJob + kOpen;
    job(0);
    state_ -= kOpen;
    for (int turn = 0; state_ % kOpen;) relax(turn);
  }

  // The next job reads these weights, each worker from the start of its own range.
  void will_read(const void* start, int64_t bytes) {
    seen_.push_back({static_cast<const char*>(start), bytes});
    matmul_.store(seen_.size(), std::memory_order_relaxed);
  }

 private:
  // The fields of `state_`. Below kOpen it counts the workers that are in the job.
  static constexpr uint64_t kOpen = 1 << 16, kStop = 1 << 17, kNextJob = 1 << 18;
  static constexpr int64_t kPrefetchBytes = 384 << 10;  // what a core's L2 cache can spare
  static constexpr int kSpinsBeforeYield = 2000;

  explicit SpinThreadPool(const std::vector<Span>& expected) : expected_(expected) { seen_.reserve(expected.size()); }

  static void relax(int& turn) {
    if (turn >= kSpinsBeforeYield) return std::this_thread::yield();
    ++turn;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void serve(int worker, int workers) {
    uint64_t last_job = 0;
    size_t matmul = -1;
    const char *next = nullptr, *end = nullptr;
    for (int turn = 0;;) {
      uint64_t state = state_;
      if (state & kStop) return;
      if (state & kOpen && state / kNextJob != last_job) {
        if ((state = state_++) & kOpen) job_(context_, worker);
        --state_;
        last_job = state / kNextJob, turn = 0;
      } else if (const size_t now = matmul_.load(std::memory_order_relaxed); now != matmul) {
        // A prefetch is only a hint, so a wrong or a stale address does no harm.
        const Span span = (matmul = now) < expected_.size() ? expected_[matmul] : Span{};
        next = span.start + span.bytes / workers * worker;
        end = next + std::min(span.bytes / workers, kPrefetchBytes);
      } else if (next < end) {
        for (int line = 0; line < 16; ++line, next += 64) __builtin_prefetch(next, 0, 2);
      } else {
        relax(turn);
      }
    }
  }

  alignas(64) std::atomic<uint64_t> state_ = 0;
  std::atomic<size_t> matmul_ = 0;
  void (*job_)(void*, int) = nullptr;
  void* context_ = nullptr;
  const std::vector<Span>& expected_;
  alignas(64) std::vector<Span> seen_;
  int size_ = 1;
};

}  // namespace ce
