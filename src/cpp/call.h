// One call from XLA: prepares the thread, runs the torch code, and puts the thread back.
//
// XLA runs some programs on the thread that launched them. On the main thread, Ctrl-C raises an
// exception at an arbitrary point of any Python code, even inside a `finally`. It cannot do that to
// C++. So the steps that must happen are sequenced here, and each is a Python function that is safe
// to repeat, and is repeated until it has run to its end.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "frame.h"
#include "registry.h"

namespace torch2jax {

// `_execute/hooks.py` describes the attributes of `hooks`.
void SetCallHooks(nb::handle hooks);

// Returns the text of the error, if there is one. `xla_thread` is false on a thread of Python's.
std::optional<std::string> ServeCall(Frame frame, const registry::Entry& entry, bool xla_thread);

}  // namespace torch2jax
