// Enough of cuBLAS, cuFFT, NVRTC and NVML for both frameworks to start, and for torch to rehearse.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstdio>

#include "machine.h"

namespace {

char handle;
constexpr int kNvmlNotSupported = 3;

int Part(int which, int major, int minor, int patch) {
  return which == MAJOR_VERSION ? major : which == MINOR_VERSION ? minor : patch;
}

}  // namespace

#define API(result, name, parameters, ...) \
  extern "C" result name parameters {      \
    MOCK_COUNT();                          \
    __VA_ARGS__;                           \
    return result(0);                      \
  }
#define BLAS(...) API(cublasStatus_t, __VA_ARGS__)

BLAS(cublasCreate, (cublasHandle_t * out), *out = cublasHandle_t(&handle))
BLAS(cublasDestroy, (cublasHandle_t))
BLAS(cublasSetStream, (cublasHandle_t, cudaStream_t))
BLAS(cublasSetWorkspace, (cublasHandle_t, void*, size_t))
BLAS(cublasSetMathMode, (cublasHandle_t, cublasMath_t))
BLAS(cublasGetProperty, (libraryPropertyType which, int* value), *value = Part(which, 13, 2, 0))
BLAS(cublasGetVersion, (cublasHandle_t, int* version), *version = 130200)
BLAS(cublasLtCreate, (cublasLtHandle_t * out), *out = cublasLtHandle_t(&handle))
BLAS(cublasLtDestroy, (cublasLtHandle_t))
BLAS(cublasLtMatmulAlgoGetHeuristic,
     (cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
      cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
      cublasLtMatmulHeuristicResult_t* results, int* found),
     *results = {};
     *found = 1)
const char* cublasGetStatusString(cublasStatus_t) { return "not supported by the mock"; }
const char* cublasLtGetStatusString(cublasStatus_t) { return "not supported by the mock"; }
size_t cublasLtGetVersion() { return 130200; }

API(int, cufftGetVersion, (int* version), *version = 12000)

API(int, nvrtcVersion, (int* major, int* minor), *major = 13; *minor = 0)
API(int, nvrtcGetPTXSize, (void*, size_t* bytes), *bytes = 1)
API(int, nvrtcGetCUBINSize, (void*, size_t* bytes), *bytes = 1)

extern "C" const char* nvmlErrorString(int) { return "not supported by the mock"; }
API(int, nvmlInit, ())
API(int, nvmlInit_v2, ())
API(int, nvmlShutdown, ())
API(int, nvmlDeviceGetHandleByPciBusId_v2, (const char*, void** out), *out = &handle)
API(int, nvmlDeviceGetComputeRunningProcesses, (void*, unsigned* count), *count = 0)
API(int, nvmlDeviceGetNvLinkRemoteDeviceType, (), return kNvmlNotSupported)
API(int, nvmlDeviceGetNvLinkRemotePciInfo_v2, (), return kNvmlNotSupported)
API(int, nvmlDeviceGetNvLinkState, (), return kNvmlNotSupported)
API(int, nvmlDeviceGetNvLinkCapability, (), return kNvmlNotSupported)
API(int, nvmlDeviceGetGpuFabricInfoV, (), return kNvmlNotSupported)
API(int, nvmlDeviceGetCurrPcieLinkGeneration, (void*, unsigned* generation), *generation = 4)
API(int, nvmlDeviceGetCurrPcieLinkWidth, (void*, unsigned* lanes), *lanes = 16)
API(int, nvmlSystemGetCudaDriverVersion_v2, (int* version), *version = 13000)
API(int, nvmlDeviceGetCount_v2, (unsigned* count), *count = mock::InstalledCount())
API(int, nvmlSystemGetDriverVersion, (char* text, unsigned size), snprintf(text, size, "580.65.06"))
