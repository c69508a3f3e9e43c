// Serves a call by replaying a CUDA graph of torch's kernels. `_execute/gpu/` captures the graphs.
//
// All of this is guarded by the GIL, which is released only while CUDA is called.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "driver.h"
#include "frame.h"

namespace torch2jax::replay {

// Graphs that share one pool of memory: those of a forward pass, and of its derivatives. Each
// replay overwrites what the one before left there, so only the latest activations exist.
struct Pool {
  bool busy = false;                // A thread is capturing or replaying. Others do without.
  bool forward_was_called = false;  // The latest forward pass was no replay, and has left a tape.
  int64_t waiting = 0;              // Forward passes replayed since the last derivative was.
  int64_t latest = 0;               // The id of the latest of those graphs, if it kept activations.
  std::vector<int32_t> ticket;      // What that replay returned.
  int64_t replays = 0;

  // `latest`, if the frame's last operand is the ticket of its activations, and otherwise 0. To
  // read a ticket is a sync. After a loop of forward passes, all but one would be read in vain.
  int64_t Claim(const Frame& frame) const;
};

class Graph {
 public:
  using Address = uintptr_t;
  // For each operand: none if the graph does not read it, or else the address at which it does.
  // An operand in `staged` is copied there. Any other must be there.
  // `results` has the address at which the graph leaves each output, apart from a ticket.
  // `ticket` is that of a forward pass, and `forward` the graph whose activations this one reads.
  Graph(const Frame& frame, driver::Handle executable, std::vector<std::optional<Address>> operands,
        std::vector<size_t> staged, std::vector<Address> results,
        std::optional<std::vector<int32_t>> ticket, bool keeps_activations, int64_t forward);

  bool Fits(const Frame& frame, int64_t forward) const;

  // Queues the copies and the graph on the default stream. `launch` is None, or is called in place
  // of launching the executable.
  void Run(const Frame& frame, Pool& pool, nb::handle launch) const;

  const int64_t id;

 private:
  driver::Handle executable_;
  std::vector<std::pair<size_t, Address>> fixed_, staged_;
  std::vector<Address> results_;
  std::optional<std::vector<int32_t>> ticket_;
  bool keeps_activations_;
  int64_t forward_;
  std::vector<std::vector<int64_t>> shapes_;  // One task serves shards of any size.
};

// What the handler needs to serve one task on one stream with no Python.
struct Replayer {
  // Whether each `(function, argument, value)` in `checks` still has `function(argument) == value`,
  // and each tensor in `layouts` has its layout.
  bool ChecksHold() const;

  // Returns false, having changed nothing, if the runner must serve the call.
  bool TryReplay(const Frame& frame);

  std::shared_ptr<Pool> pool;
  bool is_derivative = false;
  bool reads_activations = false;
  std::vector<std::shared_ptr<Graph>> ready;  // Those that have been checked, and draw nothing.
  nb::tuple checks;
  std::vector<std::pair<nb::object, std::vector<int64_t>>> layouts;  // From `ReadLayout`.
};

driver::Handle NewStream();  // On the current GPU. It does not wait for the default stream.
void ClearMemory(Graph::Address address, size_t bytes);

void Bind(nb::module_ module);

}  // namespace torch2jax::replay
