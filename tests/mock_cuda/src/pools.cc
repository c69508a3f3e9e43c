// Each GPU's default memory pool, which the driver and the runtime share. No other can be made.
//
// A pool keeps nothing back: memory returns to the GPU as soon as it is freed.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "machine.h"

using namespace mock;

namespace {

struct Pool {
  std::atomic<uint64_t> used;
};
Pool pools[kMaxDevices];

size_t SizeOf(const void* p) {
  void* start;
  size_t bytes = 0;
  FindAllocation(p, &start, &bytes);
  return bytes;
}

Error Take(void** p, size_t bytes, int device) {
  *p = Allocate(device, bytes);
  if (!*p) return kOutOfMemory;
  pools[device].used += SizeOf(*p);
  return kOk;
}

// The memory may be handed out again as soon as `stream` gets here, so freeing counts as a write.
Error GiveBack(void* p, void* stream) {
  size_t bytes = SizeOf(p);
  if (bytes == 0) return p ? kInvalidValue : kOk;
  Access(Resolve(stream), p, bytes, true, "a stream-ordered free");
  pools[DeviceOf(p)].used -= bytes;
  return Free(p) ? kOk : kInvalidValue;
}

// The driver and the runtime give the attributes the same numbers.
Error Attribute(const void* pool, int attribute, void* value) {
  if (attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {  // The switches for reuse, all on.
    *static_cast<int*>(value) = 1;
  } else if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    *static_cast<uint64_t*>(value) = 0;
  } else {
    *static_cast<uint64_t*>(value) = static_cast<const Pool*>(pool)->used;
  }
  return kOk;
}

}  // namespace

#define API(result, name, parameters, ...) \
  result name parameters {                 \
    MOCK_COUNT();                          \
    return result((__VA_ARGS__));          \
  }
#define DRIVER(...) API(CUresult, __VA_ARGS__)
#define RUNTIME(...) API(cudaError_t, __VA_ARGS__)

DRIVER(cuDeviceGetDefaultMemPool, (CUmemoryPool * pool, CUdevice device),
       *pool = CUmemoryPool(pools + device), kOk)
DRIVER(cuMemPoolGetAttribute, (CUmemoryPool pool, CUmemPool_attribute attribute, void* value),
       Attribute(pool, attribute, value))
DRIVER(cuMemPoolSetAttribute, (CUmemoryPool, CUmemPool_attribute, void*), kOk)
DRIVER(cuMemPoolSetAccess, (CUmemoryPool, const CUmemAccessDesc*, size_t), kOk)
DRIVER(cuMemAllocFromPoolAsync, (CUdeviceptr * p, size_t bytes, CUmemoryPool pool, CUstream),
       Take(reinterpret_cast<void**>(p), bytes, reinterpret_cast<Pool*>(pool) - pools))
DRIVER(cuMemFreeAsync, (CUdeviceptr p, CUstream stream),
       GiveBack(reinterpret_cast<void*>(p), stream))

RUNTIME(cudaDeviceGetDefaultMemPool, (cudaMemPool_t * pool, int device),
        *pool = cudaMemPool_t(pools + device), kOk)
RUNTIME(cudaMemPoolGetAttribute, (cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value),
        Attribute(pool, attribute, value))
RUNTIME(cudaMemPoolSetAttribute, (cudaMemPool_t, cudaMemPoolAttr, void*), kOk)
RUNTIME(cudaMemPoolTrimTo, (cudaMemPool_t, size_t), kOk)
RUNTIME(cudaMallocAsync, (void** p, size_t bytes, cudaStream_t stream),
        Take(p, bytes, Resolve(stream)->device))
RUNTIME(cudaFreeAsync, (void* p, cudaStream_t stream), GiveBack(p, stream))
