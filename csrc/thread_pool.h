// A fork-join pool in which the caller works too.
//
// Helpers spin for a moment after each job, so that the next layer starts within a microsecond, and then
// sleep, so that an idle pool disturbs nobody.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "types.h"

namespace tierbench {

class ThreadPool {
 public:
  // With `cpus`, one per thread, each helper is pinned to its own, and the first is left for the caller.
  ThreadPool(int threads, std::vector<int> cpus);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls task(i) for each i below `count`, and rethrows the first exception. Thread t starts with task t,
  // which keeps its data in its cache from call to call; the rest go to whichever thread is free.
  template <class Task>
  void run(Index count, const Task& task, bool worth_sharing = true) {
    if (worth_sharing && threads_ > 1 && count > 1) return share(count, std::cref(task));
    for (Index i = 0; i < count; ++i) {
      task(i);
    }
  }

 private:
  struct Team;
  void share(Index count, const std::function<void(Index)>& task);
  Team& team();

  int threads_;
  std::vector<int> cpus_;
  std::unique_ptr<Team> team_;
};

}  // namespace tierbench
