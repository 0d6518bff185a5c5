// The workers of thread_team.h.
#include "thread_team.h"

#ifdef _OPENMP
extern "C" void compile_engine_limit_threads(int count) { omp_set_num_threads(count); }
#else
#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace ce {
namespace {

using Job = void (*)(void*, int, int);
constexpr int kMaxThreads = 1024;

thread_local int limit = 0;
thread_local bool in_job = false;

class ThreadTeam {
 public:
  ~ThreadTeam() {
    announce(nullptr, nullptr, kMaxThreads);
    for (std::thread& worker : workers_) worker.join();
  }

  void grow(int size) {
    for (int worker = workers_.size() + 1; worker < size; ++worker)
      workers_.emplace_back(&ThreadTeam::serve, this, worker, round_.load());
  }

  void run(Job job, void* context, int size) noexcept {
    busy_ = size - 1;
    announce(job, context, size);
    in_job = true;
    job(context, 0, size);
    in_job = false;
    wait(finished_, [&] { return !busy_; });
  }

 private:
  static constexpr uint64_t kNextRound = 1 << 16;
  // Kernels follow each other within microseconds, which is less than it takes to wake a parked thread.
  static constexpr int kYieldsBeforeParking = 200;

  template <class Ready>
  void wait(std::condition_variable& signal, Ready ready) {
    for (int turn = 0; turn < kYieldsBeforeParking; ++turn, std::this_thread::yield()) {
      if (ready()) return;
    }
    std::unique_lock lock(mutex_);
    signal.wait(lock, ready);
  }

  // Under the mutex, or a thread between its last check and its sleep would miss it.
  void wake(std::condition_variable& signal) {
    std::lock_guard lock(mutex_);
    signal.notify_all();
  }

  // No job ends the workers.
  void announce(Job job, void* context, int size) {
    job_ = job, context_ = context;
    round_ = (round_ / kNextRound + 1) * kNextRound + size;
    wake(started_);
  }

  void serve(int worker, uint64_t last_round) {
    in_job = true;
    for (uint64_t round;; last_round = round) {
      wait(started_, [&] { return (round = round_) != last_round && worker < int(round % kNextRound); });
      if (!job_) return;
      job_(context_, worker, round % kNextRound);
      if (!--busy_) wake(finished_);
    }
  }

  // A round's number and its size in one word. Only its workers read the job, and the caller waits for all of them.
  alignas(64) std::atomic<uint64_t> round_ = 0;
  Job job_ = nullptr;
  void* context_ = nullptr;
  alignas(64) std::atomic<int> busy_ = 0;
  std::mutex mutex_;
  std::condition_variable started_, finished_;
  std::vector<std::thread> workers_;
};

thread_local std::unique_ptr<ThreadTeam> team;

// The child of a fork has none of the workers. It cannot join them, so it abandons the team.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { (void)team.release(); });

}  // namespace

int max_threads() {
  if (in_job) return 1;
  uint32_t count = limit;
  if (!count) torch_get_num_threads(&count);
  return std::clamp<uint32_t>(count, 1, kMaxThreads);
}

void run_on_team(Job job, void* context) {
  const int size = max_threads();
  if (size == 1) return job(context, 0, 1);
  if (!team) team = std::make_unique<ThreadTeam>();
  team->grow(size);
  team->run(job, context, size);
}

}  // namespace ce

extern "C" void compile_engine_limit_threads(int count) { ce::limit = std::max(count, 1); }
#endif
