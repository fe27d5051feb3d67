#include "encoder/thread_pool.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace model_modifier {
namespace {

struct Pool {
  std::mutex mutex;
  std::condition_variable has_task;
  std::deque<std::function<void()>> tasks;
  size_t threads = 0, idle = 0;

  void Serve() {
    for (std::unique_lock lock(mutex);; lock.lock()) {
      ++idle;
      has_task.wait(lock, [&] { return !tasks.empty(); });
      --idle;
      const std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      task();
    }
  }
};

// Never destroyed, because its threads never end.
Pool& ThePool() {
  static Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
  }();
  return *pool;
}

}  // namespace

void RunInPool(std::function<void()> task, size_t most_threads) {
  Pool& pool = ThePool();
  {
    const std::lock_guard lock(pool.mutex);
    if (pool.idle <= pool.tasks.size() && pool.threads < most_threads) {
      try {
        std::thread([&pool] { pool.Serve(); }).detach();
        ++pool.threads;
      } catch (const std::system_error&) {
        return;  // a team finishes without its helpers
      }
    }
    pool.tasks.push_back(std::move(task));
  }
  pool.has_task.notify_one();
}

}  // namespace model_modifier
