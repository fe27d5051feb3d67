#include "encoder/team.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace model_modifier {
namespace {

std::atomic<size_t> live_teams{0};

template <class Condition>
void SpinUntil(const Condition& condition) {
  for (int spins = 0; !condition(); ++spins) {
    if (spins > 1000) {
      std::this_thread::yield();  // the thread that is awaited may need this core
    } else {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#else
      asm volatile("yield");
#endif
    }
  }
}

// One worker's tasks, [begin, end) in one word.
struct alignas(64) Queue {
  std::atomic<uint64_t> range{0};
  std::atomic<bool> staffed{false};

  bool Take(bool from_front, size_t& task) {
    uint64_t seen = range.load();
    while (static_cast<uint32_t>(seen) < seen >> 32) {
      if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t{1} << 32))) {
        task = from_front ? static_cast<uint32_t>(seen) : (seen >> 32) - 1;
        return true;
      }
    }
    return false;
  }
};

}  // namespace

struct Team::State {
  explicit State(size_t threads) : queues(threads) {}

  // A loop cannot end while a worker holds a task that it has not reported, so `loop` is valid once one is taken.
  void Work(size_t worker) {
    size_t done = 0, task;
    const size_t count = std::max(workers.load(), worker + 1);
    for (size_t i = 0; i < count; ++i) {
      for (Queue& queue = queues[(worker + i) % count]; queue.Take(i == 0, task); ++done) {
        try {
          loop.call(loop.body, task, worker);
        } catch (...) {
          const std::lock_guard lock(error_mutex);
          error = std::current_exception();
        }
      }
    }
    if (done) unfinished -= done;
  }

  void Help(size_t worker) {
    const FlushDenormals flush;
    for (uint64_t seen = round; worker < workers; seen = round) {
      Work(worker);
      SpinUntil([&] { return round != seen; });
    }
    queues[worker].staffed = false;
  }

  std::vector<Queue> queues;
  Loop loop{};
  std::mutex error_mutex;
  std::exception_ptr error;
  alignas(64) std::atomic<uint64_t> round{0};
  std::atomic<size_t> workers{0};
  alignas(64) std::atomic<size_t> unfinished{0};
};

Team::Team(size_t threads, Schedule schedule)
    : schedule_(std::move(schedule)), state_(std::make_shared<State>(std::max<size_t>(threads, 1))) {
  ++live_teams;
}

Team::~Team() {
  --live_teams;
  state_->workers = 0;
  ++state_->round;
}

size_t Team::size() const { return state_->queues.size(); }

size_t Team::share() const { return DivideUp(size(), live_teams); }

void Team::Run(size_t count, Loop loop) {
  if (count <= 1) return count ? loop.call(loop.body, 0, 0) : void();
  State& state = *state_;
  const size_t workers = share();
  state.loop = loop;
  state.unfinished = count;
  state.workers = workers;
  for (size_t w = 0; w < workers; ++w) state.queues[w].range = (count * (w + 1) / workers) << 32 | count * w / workers;
  ++state.round;
  for (size_t w = 1; w < workers; ++w) {
    if (state.queues[w].staffed) continue;
    state.queues[w].staffed = true;
    try {
      // A pool whose queue is full runs the task at once, on this thread, which would then wait for itself.
      schedule_([shared = state_, w, caller = std::this_thread::get_id()] {
        if (std::this_thread::get_id() != caller) shared->Help(w);
      });
    } catch (const std::bad_alloc&) {
      break;  // those who are there do the work; leaving now would pull the loop from under them
    }
  }
  state.Work(0);
  SpinUntil([&] { return state.unfinished == 0; });
  if (state.error) std::rethrow_exception(std::exchange(state.error, nullptr));
}

}  // namespace model_modifier
