// The few functions of CUDA's driver that we call. They are looked up in the driver that XLA has
// loaded, so that this library needs no CUDA to be built or imported.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace torch2jax::driver {

using Handle = uintptr_t;  // Of a stream, an event or a graph.

// The default stream of the thread's current GPU, on which a call's torch work runs.
constexpr Handle kDefaultStream = 0;
constexpr unsigned kNonBlockingStream = 1, kEventWithoutTiming = 2;
constexpr int kNotFound = 500;

// Calling it returns CUDA's code for the outcome, which is 0 for success.
template <typename... Parameters>
class Function {
 public:
  explicit Function(const char* name) {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver) function_ = reinterpret_cast<decltype(function_)>(dlsym(driver, name));
  }
  int operator()(Parameters... arguments) const {
    return function_ ? function_(arguments...) : kNotFound;
  }

 private:
  int (*function_)(Parameters...) = nullptr;
};

struct Api {
  Function<int*> current_device{"cuCtxGetDevice"};
  Function<void*, const void*, size_t, Handle> copy{"cuMemcpyDtoDAsync_v2"};
  Function<void*, const void*, size_t, Handle> upload{"cuMemcpyHtoDAsync_v2"};
  Function<void*, const void*, size_t, Handle> download{"cuMemcpyDtoHAsync_v2"};
  Function<void*, unsigned char, size_t, Handle> fill{"cuMemsetD8Async"};
  Function<Handle*, unsigned> new_stream{"cuStreamCreate"}, new_event{"cuEventCreate"};
  Function<Handle, Handle> record{"cuEventRecord"}, launch_graph{"cuGraphLaunch"};
  Function<Handle, Handle, unsigned> wait{"cuStreamWaitEvent"};
  Function<Handle> synchronize{"cuStreamSynchronize"};
};

// Call this only while XLA is running a program on a GPU.
inline const Api& Get() {
  static const Api api;
  return api;
}

inline bool IsCurrentDevice(int ordinal) {
  int current;
  return Get().current_device(&current) == 0 && current == ordinal;
}

}  // namespace torch2jax::driver
