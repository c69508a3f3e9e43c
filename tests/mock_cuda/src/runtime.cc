// The part of the runtime API that torch uses. Kernels that were compiled ahead of time do not run.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "machine.h"

using namespace mock;

int mock_attribute(int attribute);

namespace {

constexpr Client kClient = Client::kTorch;

struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
thread_local std::vector<Configuration> configurations;

auto& KernelNames() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t Failed(Error error) { return cudaError_t(LastError() = error); }

// Most calls start the current device's context, if there is none yet.
int Device() {
  if (CurrentDevice() < 0) CurrentDevice() = 0;
  OpenContext(CurrentDevice());
  return CurrentDevice();
}

Stream* On(cudaStream_t stream) {
  Device();
  return Resolve(stream);
}

// torch is shown an Ampere card, so that it picks the kernels that most users get.
int Attribute(int attribute) {
  if (attribute == cudaDevAttrComputeCapabilityMajor) return 8;
  return attribute == cudaDevAttrComputeCapabilityMinor ? 0 : mock_attribute(attribute);
}

cudaError_t Launch(const void* function, cudaStream_t stream) {
  static auto& calls = Counter("cudaLaunchKernel");
  ++calls;
  if (On(stream)->device != Device()) {
    Report("a kernel was launched on a stream of another GPU than the current one");
    return Failed(kInvalidHandle);
  }
  if (Error error = CheckLaunch(On(stream))) return Failed(error);
  ++ThreadRehearsal().work;
  if (ThreadRehearsal().active || !computing) return cudaSuccess;
  auto found = KernelNames().find(function);
  std::string name = found == KernelNames().end() ? "?" : found->second;
  if (name.find("spin_kernel") == name.npos)
    Report("unsupported: this kernel did not run: " + name);
  return cudaSuccess;
}

}  // namespace

#define API(name, parameters, ...)         \
  extern "C" cudaError_t name parameters { \
    MOCK_COUNT();                          \
    __VA_ARGS__;                           \
    return cudaSuccess;                    \
  }
#define REQUIRE(condition, error) \
  if (!(condition)) return Failed(error)
#define CHECK(call) \
  if (Error error = (call)) return Failed(error)

// Devices

API(cudaDriverGetVersion, (int* version), *version = CUDART_VERSION)
API(cudaRuntimeGetVersion, (int* version), *version = CUDART_VERSION)
API(cudaGetLastError, (), return cudaError_t(std::exchange(LastError(), kOk)))
API(cudaPeekAtLastError, (), return cudaError_t(LastError()))
API(cudaGetDeviceCount, (int* count), *count = DeviceCount(); REQUIRE(*count, kNoDevice))
API(cudaGetDevice, (int* device), *device = std::max(CurrentDevice(), 0))
API(cudaSetDevice, (int device), REQUIRE(device >= 0 && device < DeviceCount(), kInvalidDevice);
    OpenContext(CurrentDevice() = device))
API(cudaDeviceSynchronize, (), CHECK(CheckHostWaitForDevice(Device()));
    HostWaitForDevice(kClient, Device()))
API(cudaDeviceGetAttribute, (int* value, cudaDeviceAttr attribute, int),
    *value = Attribute(attribute))
API(cudaDeviceCanAccessPeer, (int* can, int, int), *can = 0)
API(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0; *greatest = -5)
API(cudaDeviceGetPCIBusId, (char* id, int size, int device), cuDeviceGetPCIBusId(id, size, device))
API(cudaGetDriverEntryPointByVersion,
    (const char* name, void** function, unsigned version, unsigned long long,
     cudaDriverEntryPointQueryResult* status),
    cuGetProcAddress(name, function, version, 0, (CUdriverProcAddressQueryResult*)status))

const char* cudaGetErrorName(cudaError_t) { return "cudaErrorMock"; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureUnjoined:
      return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorNotSupported:
      return "not supported by the mock";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  MOCK_COUNT();
  REQUIRE(device >= 0 && device < DeviceCount(), kInvalidDevice);
  *p = {};
  cuDeviceGetName(p->name, sizeof p->name, device);
  cuDeviceGetUuid(&p->uuid, device);
  p->totalGlobalMem = kDeviceBytes;
  p->major = Attribute(cudaDevAttrComputeCapabilityMajor);
  p->minor = Attribute(cudaDevAttrComputeCapabilityMinor);
  p->warpSize = 32;
  p->unifiedAddressing = 1;
  p->maxThreadsPerBlock = p->maxThreadsPerMultiProcessor = 1024;
  p->multiProcessorCount = Attribute(cudaDevAttrMultiProcessorCount);
  p->maxBlocksPerMultiProcessor = Attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->sharedMemPerBlock = Attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 64 << 10;
  p->regsPerBlock = p->regsPerMultiprocessor = 64 << 10;
  p->l2CacheSize = Attribute(cudaDevAttrL2CacheSize);
  for (int i = 0; i < 3; ++i) {
    p->maxThreadsDim[i] = Attribute(cudaDevAttrMaxBlockDimX + i);
    p->maxGridSize[i] = Attribute(cudaDevAttrMaxGridDimX + i);
  }
  return cudaSuccess;
}

// Memory

API(cudaMalloc, (void** p, size_t bytes), CHECK(CheckUnsafeCall()); *p = Allocate(Device(), bytes);
    REQUIRE(*p, kOutOfMemory))
API(cudaFree, (void* p), CHECK(CheckUnsafeCall());
    HostWaitForDevice(kClient, p ? DeviceOf(p) : Device()); REQUIRE(Free(p), kInvalidValue))
API(cudaMemGetInfo, (size_t* left, size_t* total), *left = BytesFree(Device());
    *total = kDeviceBytes)
API(cudaHostAlloc, (void** p, size_t bytes, unsigned), Device();
    REQUIRE(posix_memalign(p, 4096, bytes) == 0, kOutOfMemory); Pin(*p, bytes))
API(cudaFreeHost, (void* p), Unpin(p); free(p))
API(cudaHostRegister, (void* p, size_t bytes, unsigned), Pin(p, bytes))
API(cudaHostUnregister, (void* p), Unpin(p))
API(cudaPointerGetAttributes, (cudaPointerAttributes * a, const void* p), *a = {};
    a->device = DeviceOf(p) >= 0 ? DeviceOf(p)
                : IsPinned(p)    ? 0
                                 : cudaInvalidDeviceId;
    a->type = DeviceOf(p) >= 0 ? cudaMemoryTypeDevice
              : IsPinned(p)    ? cudaMemoryTypeHost
                               : cudaMemoryTypeUnregistered)
API(cudaMemcpyAsync,
    (void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream),
    bool waits = DeviceOf(to) < 0 && !IsPinned(to);
    CHECK(waits ? CheckHostWait(On(stream)) : CheckLaunch(On(stream)));
    Copy(On(stream), to, from, bytes); if (waits) HostWait(kClient, On(stream)))
API(cudaMemcpyPeerAsync, (void* to, int, const void* from, int, size_t bytes, cudaStream_t stream),
    Copy(On(stream), to, from, bytes))
API(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind),
    CHECK(CheckUnsafeCall());
    Copy(On(nullptr), to, from, bytes); HostWait(kClient, On(nullptr)))
API(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t stream),
    Fill(On(stream), to, &value, 1, bytes))
API(cudaMemset, (void* to, int value, size_t bytes), Fill(On(nullptr), to, &value, 1, bytes))

// Streams and events

API(cudaStreamCreateWithPriority, (cudaStream_t * stream, unsigned, int priority),
    *stream = cudaStream_t(NewStream(Device(), kClient, priority)))
API(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned),
    *stream = cudaStream_t(NewStream(Device(), kClient, 0)))
API(cudaStreamCreate, (cudaStream_t * stream),
    *stream = cudaStream_t(NewStream(Device(), kClient, 0)))
API(cudaStreamDestroy, (cudaStream_t))
API(cudaStreamGetPriority, (cudaStream_t stream, int* priority), *priority = On(stream)->priority)
API(cudaStreamQuery, (cudaStream_t stream), CHECK(CheckHostWait(On(stream)));
    HostWait(kClient, On(stream)))
API(cudaStreamSynchronize, (cudaStream_t stream), CHECK(CheckHostWait(On(stream)));
    HostWait(kClient, On(stream)))
API(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned),
    CHECK(Wait(On(stream), (Event*)event)))
API(cudaLaunchHostFunc, (cudaStream_t, cudaHostFn_t function, void* data), function(data))
API(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned),
    *event = cudaEvent_t(new Event{Device()}))
API(cudaEventCreate, (cudaEvent_t * event), *event = cudaEvent_t(new Event{Device()}))
API(cudaEventDestroy, (cudaEvent_t event), delete (Event*)event)
API(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream),
    REQUIRE(Record((Event*)event, On(stream)) == kOk, kInvalidHandle))
API(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned),
    REQUIRE(Record((Event*)event, On(stream)) == kOk, kInvalidHandle))
API(cudaEventQuery, (cudaEvent_t event), CHECK(CheckHostWait((Event*)event));
    HostWait(kClient, (Event*)event))
API(cudaEventSynchronize, (cudaEvent_t event), CHECK(CheckHostWait((Event*)event));
    HostWait(kClient, (Event*)event))
API(cudaEventElapsedTime, (float* ms, cudaEvent_t start, cudaEvent_t end),
    *ms = 1e3 * (((Event*)end)->seconds - ((Event*)start)->seconds))

// Kernels

API(cudaFuncSetAttribute, (const void*, cudaFuncAttribute, int))
API(cudaFuncGetAttributes, (cudaFuncAttributes * a, const void*), *a = {};
    a->maxThreadsPerBlock = 1024; a->numRegs = 32; a->ptxVersion = a->binaryVersion = 80)
API(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
    (int* blocks, const void*, int, size_t, unsigned), *blocks = 4)

extern "C" {

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t,
                             cudaStream_t stream) {
  return Launch(function, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
  return Launch(function, config->stream);
}

// What nvcc's generated code calls, as declared in the toolkit's crt/ headers.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  KernelNames()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  Configuration c = configurations.back();
  configurations.pop_back();
  *grid = c.grid, *block = c.block, *shared = c.shared, *stream = c.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t,
                               cudaStream_t stream) {
  return Launch(kernel, stream);
}
}
