#include "copy.h"

#include <cstring>

#include "driver.h"

namespace torch2jax {
namespace {

// Above this size torch's multi-threaded copy, which also drops the GIL, beats memcpy.
constexpr size_t kMemcpyLimit = 256 * 1024;

}  // namespace

bool TryCopyBytes(void* to, const void* from, size_t bytes, dl::Device device) {
  if (bytes == 0 || to == from) return true;
  if (device.type == dl::kCuda) {
    // The function may have selected another GPU, whose default stream would be the wrong one.
    return driver::IsCurrentDevice(device.index) &&
           driver::Get().copy(to, from, bytes, driver::kDefaultStream) == 0;
  }
  if (device.type != dl::kCpu || bytes > kMemcpyLimit) return false;
  std::memmove(to, from, bytes);
  return true;
}

}  // namespace torch2jax
