// cuFFT as XLA uses it, straight from the definition of the transform. torch's FFTs do not get
// here.
#include <cufft.h>

#include <complex>
#include <deque>
#include <mutex>
#include <numbers>

#include "machine.h"

using namespace mock;

namespace {

using Complex = std::complex<double>;

// XLA's arrays are dense and row-major, so a plan needs no strides.
struct Plan {
  std::vector<size_t> sizes;
  size_t batch = 0;
  cudaStream_t stream = nullptr;
};

std::mutex mutex;
std::deque<Plan>& plans = *new std::deque<Plan>;

Plan& PlanOf(cufftHandle handle) {
  std::lock_guard lock(mutex);
  return plans.at(handle);
}

template <typename Int>
void Describe(cufftHandle handle, int rank, const Int* sizes, Int batch, size_t* scratch_bytes) {
  PlanOf(handle).sizes.assign(sizes, sizes + rank);
  PlanOf(handle).batch = batch;
  *scratch_bytes = 0;
}

// Transforms the axis that has `size` elements, which lie `stride` apart.
void TransformAxis(std::vector<Complex>& values, size_t size, size_t stride, int sign) {
  std::vector<Complex> result(values.size());
  for (size_t at = 0; at < values.size(); ++at) {
    size_t k = at / stride % size, first = at - k * stride;
    for (size_t j = 0; j < size; ++j) {
      double angle = sign * 2 * std::numbers::pi * (j * k % size) / size;
      result[at] += values[first + j * stride] * std::polar(1.0, angle);
    }
  }
  values = std::move(result);
}

template <typename T>
cufftResult Transform(cufftHandle handle, const void* from, void* to, int sign) {
  const Plan& plan = PlanOf(handle);
  size_t count = plan.batch;
  for (size_t size : plan.sizes) count *= size;
  std::vector<std::complex<T>> stored(count);
  Copy(Resolve(plan.stream), stored.data(), from, count * sizeof stored[0]);
  std::vector<Complex> values(stored.begin(), stored.end());
  size_t stride = count / plan.batch;
  for (size_t size : plan.sizes) TransformAxis(values, size, stride /= size, sign);
  for (size_t i = 0; i < count; ++i) stored[i] = std::complex<T>(values[i]);
  Copy(Resolve(plan.stream), to, stored.data(), count * sizeof stored[0]);
  return CUFFT_SUCCESS;
}

}  // namespace

#define API(name, parameters, ...) \
  cufftResult name parameters {    \
    MOCK_COUNT();                  \
    __VA_ARGS__;                   \
    return CUFFT_SUCCESS;          \
  }

API(cufftGetVersion, (int* version), *version = 12000)
API(cufftCreate, (cufftHandle * handle), std::lock_guard lock(mutex); *handle = plans.size();
    plans.emplace_back())
API(cufftDestroy, (cufftHandle))
API(cufftSetAutoAllocation, (cufftHandle, int))
API(cufftSetWorkArea, (cufftHandle, void*))
API(cufftSetStream, (cufftHandle handle, cudaStream_t stream), PlanOf(handle).stream = stream)
API(cufftMakePlanMany,
    (cufftHandle handle, int rank, int* sizes, int*, int, int, int*, int, int, cufftType, int batch,
     size_t* scratch_bytes),
    Describe(handle, rank, sizes, batch, scratch_bytes))
API(cufftMakePlanMany64,
    (cufftHandle handle, int rank, long long* sizes, long long*, long long, long long, long long*,
     long long, long long, cufftType, long long batch, size_t* scratch_bytes),
    Describe(handle, rank, sizes, batch, scratch_bytes))
API(cufftExecC2C, (cufftHandle handle, cufftComplex* from, cufftComplex* to, int sign),
    return Transform<float>(handle, from, to, sign))
API(cufftExecZ2Z, (cufftHandle handle, cufftDoubleComplex* from, cufftDoubleComplex* to, int sign),
    return Transform<double>(handle, from, to, sign))
