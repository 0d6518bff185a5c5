// Parallel loops for the kernels: on the SpinThreadPool if the caller leads one, and else on OpenMP.
#pragma once

#include "spin_pool.h"

namespace ce {

inline int threads() { return SpinThreadPool::current ? SpinThreadPool::current->size() : omp_get_max_threads(); }

// Runs `work(next)` on each thread. `next()` gives tasks of [0, count), and then -1.
//
// A thread walks through a range of its own, which keeps its reads sequential. Then it steals work: on a shared
// machine, or with two kinds of core, some are much slower.
template <class Work>
void run_parallel(int64_t count, bool worthwhile, Work work) {
  constexpr int kMaxRanges = 256;
  struct alignas(64) Range {
    int64_t next, end;
  } ranges[kMaxRanges];
  const int parts = worthwhile && count > 1 ? std::min(threads(), kMaxRanges) : 1;
  for (int i = 0; i < parts; ++i) ranges[i] = {i * count / parts, (i + 1) * count / parts};
  auto job = [&](int own) {
    int done = 0;
    work([&]() -> int64_t {
      for (; done < parts; ++done) {
        Range& range = ranges[(own + done) % parts];
        const int64_t task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
        if (task < range.end) return task;
      }
      return -1;
    });
  };
  if (parts == 1) return job(0);
  if (SpinThreadPool::current) return SpinThreadPool::current->run(job);
#pragma omp parallel
  job(omp_get_thread_num());
}

template <class Work>
void for_each_task(int64_t count, bool worthwhile, Work work) {
  run_parallel(count, worthwhile, [&](auto next) {
    for (int64_t task; (task = next()) >= 0;) work(task);
  });
}

}  // namespace ce
