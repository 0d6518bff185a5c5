// How the kernels use OpenMP's threads.
#pragma once
#include "tensor.h"

namespace ce {

// Runs `work(next)` on each thread. `next()` gives tasks of [0, count), and then -1.
//
// A thread walks through a range of its own, which keeps its reads sequential. Then it helps the others: on a shared
// machine, or with two kinds of core, some are much slower.
template <class Work>
void share_out(int64_t count, bool worthwhile, Work work) {
  constexpr int kMostRanges = 256;
  struct alignas(64) Range {
    int64_t next, end;
  } ranges[kMostRanges];
  const int team = worthwhile ? omp_get_max_threads() : 1, parts = std::min(team, kMostRanges);
  for (int i = 0; i < parts; ++i) ranges[i] = {i * count / parts, (i + 1) * count / parts};
#pragma omp parallel num_threads(team)
  {
    const int own = omp_get_thread_num();
    int done = 0;
    work([&]() -> int64_t {
      for (; done < parts; ++done) {
        Range& range = ranges[(own + done) % parts];
        const int64_t task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
        if (task < range.end) return task;
      }
      return -1;
    });
  }
}

}  // namespace ce
