// How the kernels share their work among threads: a crew's if the caller leads one, and else OpenMP's.
#pragma once

#include "crew.h"

namespace ce {

inline int threads() { return Crew::led ? Crew::led->size() : omp_get_max_threads(); }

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
  const int parts = worthwhile && count > 1 ? std::min(threads(), kMostRanges) : 1;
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
  if (Crew::led) return Crew::led->run(job);
#pragma omp parallel
  job(omp_get_thread_num());
}

template <class Work>
void for_each_task(int64_t count, bool worthwhile, Work work) {
  share_out(count, worthwhile, [&](auto next) {
    for (int64_t task; (task = next()) >= 0;) work(task);
  });
}

}  // namespace ce
