// The part of the driver API that XLA and torch use.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <functional>
#include <mutex>
#include <utility>

#include "machine.h"
#include "ptx.h"

using namespace mock;

namespace {

constexpr Client kClient = Client::kXla;
char contexts[kMaxDevices];
thread_local std::vector<int> pushed;

CUcontext ContextOf(int device) { return device < 0 ? nullptr : CUcontext(contexts + device); }
int DeviceOfContext(CUcontext context) { return context ? (char*)context - contexts : -1; }
void* Pointer(CUdeviceptr p) { return reinterpret_cast<void*>(p); }

// While the GPUs are stalled, XLA does not hear that its work has finished.
std::atomic<bool> stalled;
std::mutex stall_mutex;
std::vector<std::function<void()>> held;

void WhenDone(Stream* stream, std::function<void()> callback) {
  if (std::lock_guard lock(stall_mutex); stalled) return held.push_back(std::move(callback));
  HostWait(kClient, stream);
  callback();
}

}  // namespace

extern "C" void mock_set_stalled(int on) {
  std::unique_lock lock(stall_mutex);
  stalled = on;
  auto callbacks = std::exchange(held, {});
  lock.unlock();
  for (int device = 0; !on && device < DeviceCount(); ++device) HostWaitForDevice(kClient, device);
  for (auto& callback : callbacks) callback();
}

// XLA is shown a Turing card, for which it generates neither Triton nor tensor-core code.
int mock_attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 7;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 5;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return 0x7fffffff;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return 64 << 10;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 40;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return 16;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return 1'500'000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 5'000'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 256;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 4 << 20;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

#define API(name, parameters, ...) \
  CUresult name parameters {       \
    MOCK_COUNT();                  \
    __VA_ARGS__;                   \
    return CUDA_SUCCESS;           \
  }
#define REQUIRE(condition, error) \
  if (!(condition)) return CUresult(error)
#define IN_CONTEXT() REQUIRE(CurrentDevice() >= 0, kInvalidContext)

// Devices and contexts

API(cuInit, (unsigned), REQUIRE(DeviceCount() > 0, kNoDevice))
API(cuDriverGetVersion, (int* version), *version = CUDA_VERSION)
API(cuGetErrorName, (CUresult, const char** text), *text = "CUDA_ERROR_MOCK")
API(cuGetErrorString, (CUresult error, const char** text),
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error in mock CUDA")
API(cuGetProcAddress,
    (const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* status),
    static void* self = dlopen("libcuda.so.1", RTLD_LAZY);
    *function = dlsym(self, (name + std::string("_v2")).c_str());
    if (!*function) * function = dlsym(self, name);
    if (status) * status = *function ? CU_GET_PROC_ADDRESS_SUCCESS
                                     : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)
API(cuDeviceGetCount, (int* count), *count = DeviceCount())
API(cuDeviceGet, (CUdevice * device, int ordinal),
    REQUIRE(ordinal >= 0 && ordinal < DeviceCount(), kInvalidDevice);
    *device = ordinal)
API(cuDeviceGetName, (char* name, int size, CUdevice), snprintf(name, size, "Mock GPU"))
API(cuDeviceGetUuid, (CUuuid * id, CUdevice device),
    memset(id, 1 + PhysicalIndex(device), sizeof *id))
API(cuDeviceGetPCIBusId, (char* id, int size, CUdevice device),
    snprintf(id, size, "0000:f%d:00.0", PhysicalIndex(device)))
API(cuDeviceTotalMem, (size_t* bytes, CUdevice), *bytes = kDeviceBytes)
API(cuDeviceGetAttribute, (int* value, CUdevice_attribute attribute, CUdevice),
    *value = mock_attribute(attribute))
API(cuDeviceCanAccessPeer, (int* can, CUdevice, CUdevice), *can = 0)
API(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned* flags, int* active), *flags = 0;
    *active = HasContext(device))
API(cuDevicePrimaryCtxSetFlags, (CUdevice, unsigned))
API(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice device), OpenContext(device);
    *context = ContextOf(device))
API(cuDevicePrimaryCtxRelease, (CUdevice))
API(cuCtxGetCurrent, (CUcontext * context), *context = ContextOf(CurrentDevice()))
API(cuCtxSetCurrent, (CUcontext context), CurrentDevice() = DeviceOfContext(context))
API(cuCtxPushCurrent, (CUcontext context), pushed.push_back(CurrentDevice());
    CurrentDevice() = DeviceOfContext(context))
API(cuCtxPopCurrent, (CUcontext * context), REQUIRE(!pushed.empty(), kInvalidContext);
    if (context) * context = ContextOf(CurrentDevice()); CurrentDevice() = pushed.back();
    pushed.pop_back())
API(cuCtxGetDevice, (CUdevice * device), IN_CONTEXT(); *device = CurrentDevice())
API(cuCtxSynchronize, (), IN_CONTEXT(); HostWaitForDevice(kClient, CurrentDevice()))
API(cuCtxGetStreamPriorityRange, (int* least, int* greatest), *least = 0; *greatest = -5)

// Memory

API(cuMemGetInfo, (size_t* left, size_t* total), IN_CONTEXT(); *left = BytesFree(CurrentDevice());
    *total = kDeviceBytes)
API(cuMemAlloc, (CUdeviceptr * p, size_t bytes), IN_CONTEXT();
    *p = CUdeviceptr(Allocate(CurrentDevice(), bytes)); REQUIRE(*p, kOutOfMemory))
API(cuMemFree, (CUdeviceptr p), REQUIRE(Free(Pointer(p)), kInvalidValue))
API(cuMemHostAlloc, (void** p, size_t bytes, unsigned),
    REQUIRE(posix_memalign(p, 4096, bytes) == 0, kOutOfMemory);
    Pin(*p, bytes))
API(cuMemFreeHost, (void* p), Unpin(p); free(p))
API(cuMemHostRegister, (void* p, size_t bytes, unsigned), Pin(p, bytes))
API(cuMemHostUnregister, (void* p), Unpin(p))
API(cuMemGetAddressRange, (CUdeviceptr * start, size_t* bytes, CUdeviceptr p), void* found;
    size_t size; REQUIRE(FindAllocation(Pointer(p), &found, &size), kNotFound);
    if (start) * start = CUdeviceptr(found); if (bytes) * bytes = size)

// Reserving addresses is what allocates. XLA maps each range once, on the current device.
API(cuMemGetAllocationGranularity,
    (size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags), *bytes = 4096)
API(cuMemAddressReserve, (CUdeviceptr * p, size_t bytes, size_t, CUdeviceptr, unsigned long long),
    return cuMemAlloc(p, bytes))
API(cuMemAddressFree, (CUdeviceptr p, size_t), return cuMemFree(p))
API(cuMemCreate,
    (CUmemGenericAllocationHandle * handle, size_t, const CUmemAllocationProp*, unsigned long long),
    *handle = 1)
API(cuMemRetainAllocationHandle, (CUmemGenericAllocationHandle * handle, void*), *handle = 1)
API(cuMemRelease, (CUmemGenericAllocationHandle))
API(cuMemMap, (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))
API(cuMemUnmap, (CUdeviceptr, size_t))
API(cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr p) {
  MOCK_COUNT();
  int device = DeviceOf(Pointer(p));
  REQUIRE(device >= 0 || IsPinned(Pointer(p)), kInvalidValue);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *(CUcontext*)out = ContextOf(std::max(device, 0));
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *(int*)out = std::max(device, 0);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      *(bool*)out = false;
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(unsigned*)out = device < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return cuMemGetAddressRange((CUdeviceptr*)out, nullptr, p);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return cuMemGetAddressRange(nullptr, (size_t*)out, p);
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

API(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream),
    Copy(Resolve(stream), Pointer(to), Pointer(from), bytes))
API(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t bytes, CUstream stream),
    Copy(Resolve(stream), Pointer(to), from, bytes))
API(cuMemcpyDtoHAsync, (void* to, CUdeviceptr from, size_t bytes, CUstream stream),
    Copy(Resolve(stream), to, Pointer(from), bytes);
    HostWait(Client::kTorch, Resolve(stream)))  // The user is about to look at the values.
API(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream),
    Copy(Resolve(stream), Pointer(to), Pointer(from), bytes))
API(cuMemcpyPeerAsync,
    (CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes, CUstream stream),
    Copy(Resolve(stream), Pointer(to), Pointer(from), bytes))
API(cuMemcpyHtoD, (CUdeviceptr to, const void* from, size_t bytes),
    Copy(Resolve(nullptr), Pointer(to), from, bytes);
    HostWait(kClient, Resolve(nullptr)))
API(cuMemcpyDtoH, (void* to, CUdeviceptr from, size_t bytes),
    Copy(Resolve(nullptr), to, Pointer(from), bytes);
    HostWait(kClient, Resolve(nullptr)))
API(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t count, CUstream stream),
    Fill(Resolve(stream), Pointer(to), &value, 1, count))
API(cuMemsetD32Async, (CUdeviceptr to, unsigned value, size_t count, CUstream stream),
    Fill(Resolve(stream), Pointer(to), &value, 4, count))
API(cuMemsetD8, (CUdeviceptr to, unsigned char value, size_t count),
    Fill(Resolve(nullptr), Pointer(to), &value, 1, count);
    HostWait(kClient, Resolve(nullptr)))
API(cuMemsetD32, (CUdeviceptr to, unsigned value, size_t count),
    Fill(Resolve(nullptr), Pointer(to), &value, 4, count);
    HostWait(kClient, Resolve(nullptr)))

// Streams and events

API(cuStreamCreateWithPriority, (CUstream * stream, unsigned, int priority), IN_CONTEXT();
    *stream = CUstream(NewStream(CurrentDevice(), kClient, priority)))
API(cuStreamCreate, (CUstream * stream, unsigned), IN_CONTEXT();
    *stream = CUstream(NewStream(CurrentDevice(), kClient, 0)))
API(cuStreamDestroy, (CUstream))
API(cuStreamGetCtx, (CUstream stream, CUcontext* context),
    *context = ContextOf(Resolve(stream)->device))
API(cuStreamQuery, (CUstream stream), HostWait(kClient, Resolve(stream)))
API(cuStreamSynchronize, (CUstream stream), HostWait(kClient, Resolve(stream)))
API(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
    return CUresult(Wait(Resolve(stream), (Event*)event)))
API(cuLaunchHostFunc, (CUstream stream, CUhostFn function, void* data),
    WhenDone(Resolve(stream), [=] { function(data); }))
API(cuStreamAddCallback, (CUstream stream, CUstreamCallback function, void* data, unsigned),
    WhenDone(Resolve(stream), [=] { function(stream, CUDA_SUCCESS, data); }))
API(cuEventCreate, (CUevent * event, unsigned), IN_CONTEXT();
    *event = CUevent(new Event{CurrentDevice()}))
API(cuEventDestroy, (CUevent event), delete (Event*)event)
API(cuEventRecord, (CUevent event, CUstream stream), ((Event*)event)->stalled = stalled;
    return CUresult(Record((Event*)event, Resolve(stream))))
API(cuEventQuery, (CUevent event),
    REQUIRE(!((Event*)event)->stalled || !stalled, CUDA_ERROR_NOT_READY);
    HostWait(kClient, (Event*)event))
API(cuEventSynchronize, (CUevent event), HostWait(kClient, (Event*)event))
API(cuEventElapsedTime, (float* ms, CUevent start, CUevent end),
    *ms = 1e3 * (((Event*)end)->seconds - ((Event*)start)->seconds))

// Kernels. ptxas.c leaves PTX as it is, so that is what arrives here.

API(cuModuleLoadData, (CUmodule * module, const void* image), IN_CONTEXT();
    *module = CUmodule(ptx::Load(ThreadRehearsal().active ? "" : (const char*)image,
                                 CurrentDevice())))
API(cuModuleLoadFatBinary, (CUmodule * module, const void* image),
    return cuModuleLoadData(module, image))
API(cuModuleLoadDataEx, (CUmodule * module, const void* image, unsigned, CUjit_option*, void**),
    return cuModuleLoadData(module, image))
API(cuModuleUnload, (CUmodule module), ptx::Unload((ptx::Module*)module))
API(cuModuleGetFunction, (CUfunction * function, CUmodule module, const char* name),
    *function = CUfunction(ThreadRehearsal().active ? (void*)module
                                                    : ptx::FindKernel((ptx::Module*)module, name));
    REQUIRE(*function, kNotFound))
API(cuModuleGetGlobal, (CUdeviceptr * p, size_t* bytes, CUmodule module, const char* name),
    void* found;
    size_t size; REQUIRE(ptx::FindGlobal((ptx::Module*)module, name, &found, &size), kNotFound);
    if (p) * p = CUdeviceptr(found); if (bytes) * bytes = size)
API(cuFuncGetAttribute, (int* value, CUfunction_attribute attribute, CUfunction),
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
API(cuFuncSetAttribute, (CUfunction, CUfunction_attribute, int))
API(cuFuncSetCacheConfig, (CUfunction, CUfunc_cache))
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, CUfunction, int, size_t),
    *blocks = 4)
API(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
    (int* blocks, CUfunction, int, size_t, unsigned), *blocks = 4)

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream handle,
                        void** arguments, void**) {
  MOCK_COUNT();
  Stream* stream = Resolve(handle);
  if (stream->device != CurrentDevice()) {
    Report("a kernel was launched on a stream of another GPU than the current one");
    return CUDA_ERROR_INVALID_HANDLE;
  }
  ++ThreadRehearsal().work;
  if (ThreadRehearsal().active || !computing) return CUresult(CheckLaunch(stream));
  if (stream->capture) Report("unsupported: a kernel in PTX was launched during a capture");
  ptx::Launch launch{{gx, gy, gz}, {bx, by, bz}, shared, arguments};
  return CUresult(ptx::Run((ptx::Kernel*)function, launch, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}
