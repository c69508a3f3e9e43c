#include "copy.h"

#include <dlfcn.h>

#include <cstring>

namespace torch2jax {
namespace {

// Above this size torch's multi-threaded copy, which also drops the GIL, beats memcpy.
constexpr size_t kMemcpyLimit = 256 * 1024;

// Returns 0 for success. It is looked up in the driver that XLA has loaded, so that this library
// needs no CUDA to be built or imported.
using CudaCopy = int (*)(void* to, const void* from, size_t bytes, uintptr_t stream);

CudaCopy FindCudaCopy() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver ? reinterpret_cast<CudaCopy>(dlsym(driver, "cuMemcpyDtoDAsync_v2")) : nullptr;
}

}  // namespace

bool TryCopyBytes(void* to, const void* from, size_t bytes, dl::Device device, uintptr_t stream) {
  if (bytes == 0 || to == from) return true;
  if (device.type == dl::kCuda) {
    static const CudaCopy copy = FindCudaCopy();
    return copy != nullptr && copy(to, from, bytes, stream) == 0;
  }
  if (device.type != dl::kCpu || bytes > kMemcpyLimit) return false;
  std::memmove(to, from, bytes);
  return true;
}

}  // namespace torch2jax
