// A fork-join thread pool on std::thread, in OpenMP's place where the compiler has none, as Apple's.
//
// As with OpenMP, each calling thread has workers of its own, so callers never wait for each other.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

namespace ce {

#ifdef _OPENMP
inline int max_threads() { return omp_get_max_threads(); }
#else
// The calling thread's limit, or else torch's. One inside a job.
int max_threads();

void run_on_team(void (*job)(void* context, int worker, int workers), void* context);

// Runs `job(worker, workers)`, which must not throw, on max_threads() threads at once. The caller is worker 0.
template <class Job>
void run_on_team(Job job) {
  run_on_team([](void* context, int worker, int workers) { (*static_cast<Job*>(context))(worker, workers); }, &job);
}
#endif

}  // namespace ce

// Sets max_threads() for the calling thread alone.
extern "C" void compile_engine_limit_threads(int count);
