// Enough of cuBLAS, NVRTC and NVML for both frameworks to start, and for torch to rehearse.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <complex>
#include <cstdio>

#include "machine.h"

namespace {

char handle;
thread_local cudaStream_t blas_stream;  // Both frameworks set it right before each call.
constexpr int kNvmlNotSupported = 3;

int Part(int which, int major, int minor, int patch) {
  return which == MAJOR_VERSION ? major : which == MINOR_VERSION ? minor : patch;
}

// XLA divides the result of an inverse FFT in this way.
template <typename T>
void Scale(int count, T factor, void* x) {
  std::vector<T> values(count);
  mock::Copy(mock::Resolve(blas_stream), values.data(), x, count * sizeof(T));
  for (T& value : values) value *= factor;
  mock::Copy(mock::Resolve(blas_stream), x, values.data(), count * sizeof(T));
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
BLAS(cublasSetStream, (cublasHandle_t, cudaStream_t stream), blas_stream = stream)
BLAS(cublasGetPointerMode, (cublasHandle_t, cublasPointerMode_t* mode),
     *mode = CUBLAS_POINTER_MODE_HOST)
BLAS(cublasSetPointerMode, (cublasHandle_t, cublasPointerMode_t))
BLAS(cublasGetMathMode, (cublasHandle_t, cublasMath_t* mode), *mode = CUBLAS_DEFAULT_MATH)
BLAS(cublasCscal, (cublasHandle_t, int count, const cuComplex* factor, cuComplex* x, int),
     Scale(count, std::complex(factor->x, factor->y), x))
BLAS(cublasZscal,
     (cublasHandle_t, int count, const cuDoubleComplex* factor, cuDoubleComplex* x, int),
     Scale(count, std::complex(factor->x, factor->y), x))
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
