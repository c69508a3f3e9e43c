// The XLA FFI entry points, and the switches that stop them from entering Python.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace torch2jax {

XLA_FFI_Error* CpuHandler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* CudaHandler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* RocmHandler(XLA_FFI_CallFrame* frame);

// From now on calls fail without touching the interpreter.
void RefuseAfterExit();
void RefuseAfterFork();

// The number of calls that are in Python, or on their way in.
int ActiveCalls();

struct CallCounts {
  int64_t succeeded = 0, failed = 0;
};
CallCounts EndedCalls();

}  // namespace torch2jax
