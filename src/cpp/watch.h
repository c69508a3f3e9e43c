// Tells whether Python objects still hold what they held before. Every call asks this of its
// function's closure, and in Python that would cost as much as a small model's forward pass.
#pragma once

#include <nanobind/nanobind.h>

namespace torch2jax::watch {

// A probe is a dict, a list, or a pair `(function, argument)`. Its reading is a tuple of the dict's
// keys and values by turns, or of the list's items, or what the function returns: None if it
// raises.
nanobind::tuple Read(nanobind::tuple probes);

// Whether each probe would give the very objects of its reading again. Both are tuples.
bool Unchanged(nanobind::handle probes, nanobind::handle readings);

}  // namespace torch2jax::watch
