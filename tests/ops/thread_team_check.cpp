// The parallel loops without OpenMP, for test_native.py. It aborts at the first thing that does not hold.
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <set>

#include "threads.h"

using namespace ce;

extern "C" int32_t torch_get_num_threads(uint32_t* count) { return *count = 2, 0; }

// The threads meet, so they must all be running at once.
void check_team(int size) {
  require(threads() == size, "the limit is the calling thread's own");
  std::vector<std::thread::id> ids(size);
  std::barrier meeting(size);
  run_on_team([&](int worker, int workers) {
    require(workers == size, "the team has the limit's size");
    ids[worker] = std::this_thread::get_id();
    meeting.arrive_and_wait();
    for_each_task(5, true, [&](int64_t) { require(std::this_thread::get_id() == ids[worker], "nesting is serial"); });
  });
  require(std::set(ids.begin(), ids.end()).size() == size_t(size), "each worker is a thread");
}

void check_tasks(int count) {
  std::vector<int> runs(count);
  for_each_task(count, true, [&](int64_t task) { ++runs[task]; });
  require(std::count(runs.begin(), runs.end(), 1) == count, "each task runs once");
}

void be_a_caller(int caller) {
  check_team(2);
  std::vector<SpinThreadPool::Span> weights;
  for (int round = 0; round < 200; ++round) {
    const int size = 1 + (round * 3 + caller) % 5;
    compile_engine_limit_threads(size);
    check_team(size), check_tasks(round);
    SpinThreadPool::lead(weights, [&] {
      require(threads() == size, "the spin pool has the limit's size");
      for (int job = 0; job < 5; ++job) check_tasks(round + job);
    });
    if (round % 20 == 0) usleep(20'000);  // for the workers to park
  }
}

int main() {
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 3; ++caller) callers.emplace_back(be_a_caller, caller);
  for (std::thread& caller : callers) caller.join();
  check_team(2);
  usleep(20'000);
  const clock_t before = clock();
  usleep(200'000);
  require(clock() - before < CLOCKS_PER_SEC / 50, "idle workers are parked");
#ifndef __SANITIZE_THREAD__  // which refuses new threads after a fork
  if (!fork()) return alarm(20), check_team(2), 0;
  int status;
  require(wait(&status) > 0 && !status, "the child of a fork gets new workers");
#endif
}
