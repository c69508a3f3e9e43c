// Copies between dense buffers on one device, without making a tensor for torch to do it.
#pragma once

#include <cstddef>

#include "dlpack.h"

namespace torch2jax {

// On a GPU the copy is queued on the default stream, after the call's kernels. Returns false,
// having done nothing, if torch should copy.
bool TryCopyBytes(void* to, const void* from, size_t bytes, dl::Device device);

}  // namespace torch2jax
