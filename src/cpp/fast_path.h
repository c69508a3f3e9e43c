// A call with none of the runner's Python, unless something unusual happens.
#pragma once

#include <nanobind/nanobind.h>

#include "frame.h"
#include "registry.h"

namespace torch2jax::fast_path {

// Calls `path.function(*inputs)`, stores its outputs and returns None. If the function wrote to an
// input, or an output is not just what XLA expects, it returns (inputs, result) for the
// runner to go on from. The function's exception is thrown.
nb::object Run(Frame& frame, const registry::FastPath& path);

}  // namespace torch2jax::fast_path
