// Maps the name in a custom call to the Python objects that serve it. Guarded by the GIL.
//
// Every reference is borrowed, so that the registry keeps no model alive. A runner must remove
// itself before it is destroyed, and must keep the parts of its fast paths alive until then.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>
#include <utility>

namespace torch2jax::registry {

// A device's ordinal and XLA's stream on it. The stream is 0 on the CPU, and only there.
using Queue = std::pair<int32_t, uintptr_t>;

struct FastPath {
  nanobind::handle function;  // Of the input tensors, or a `Replayer`. Null for no fast path.
  nanobind::handle views;     // A `Views`.
  nanobind::handle watched;   // `(probes, readings)`. It applies only while those are unchanged.
};

struct Entry {
  nanobind::handle runner;  // Null if the name is unknown.
  FastPath fast_path;
};

void Add(std::string_view name, nanobind::handle runner);
void Remove(std::string_view name);
Entry Find(std::string_view name, Queue queue = {});

// Does nothing unless `name` is still that of `runner`.
void SetFastPath(std::string_view name, nanobind::handle runner, Queue queue, FastPath path);
void ClearFastPaths();

}  // namespace torch2jax::registry
