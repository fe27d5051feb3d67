// The threads of one call.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "kernels/cpu.h"

namespace model_modifier {

// A forward pass is a hundred short parallel loops, so the helpers that it borrows from a pool stay, spinning, until
// the team ends. The calling thread works too and never waits for a helper to arrive, so a busy pool cannot block it.
// Teams that exist at the same time divide the pool between them.
class Team {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Team(size_t threads, Schedule schedule);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // Workers are numbered below this.
  size_t size() const;
  // How many of them this team may use just now.
  size_t share() const;

  // Runs body(task, worker) for each task below `count`, and rethrows an exception if one threw. A worker starts with
  // a contiguous range of its own, and then takes from the ends of the others'.
  template <class Body>
  void ForEach(size_t count, const Body& body) {
    Run(count,
        {&body, [](const void* b, size_t task, size_t worker) { (*static_cast<const Body*>(b))(task, worker); }});
  }

 private:
  struct Loop {
    const void* body;
    void (*call)(const void* body, size_t task, size_t worker);
  };
  struct State;

  void Run(size_t count, Loop loop);

  FlushDenormals flush_;
  Schedule schedule_;
  std::shared_ptr<State> state_;
};

}  // namespace model_modifier
