// cuDNN's descriptors, with which torch lays out an RNN's weights. kernels.py does the arithmetic.
#include <algorithm>

#include "machine.h"

namespace {

struct Descriptor {
  int type, gates, directions, input, hidden, output, layers;  // Of an RNN.
  int rows = 0, columns = 0;                                   // Of a tensor.

  size_t Width() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }

  // Matrices go from the input to each gate, from the state to each gate, and then to the output.
  Descriptor Matrix(int layer, int id) const {
    Descriptor matrix{type};
    matrix.rows = id < 2 * gates ? hidden : output == hidden ? 0 : output;
    matrix.columns = id >= 2 * gates      ? hidden
                     : id >= gates        ? output
                     : layer < directions ? input
                                          : output * directions;
    return matrix;
  }

  // All matrices come first, and then all biases.
  size_t MatrixOffset(int layer, int id) const {
    size_t offset = 0;
    for (int count = 2 * gates + 1, i = 0; i < layer * count + id; ++i) {
      Descriptor matrix = Matrix(i / count, i % count);
      offset += size_t(matrix.rows) * matrix.columns * Width();
    }
    return offset;
  }

  size_t BiasOffset(int layer, int id) const {
    return MatrixOffset(layers * directions, 0) + (layer * 2 * gates + id) * hidden * Width();
  }
};

char handle;

}  // namespace

#define API(name, parameters, ...) \
  extern "C" int name parameters { \
    MOCK_COUNT();                  \
    __VA_ARGS__;                   \
    return 0;                      \
  }
#define DESCRIPTOR(kind)                                                           \
  API(cudnnCreate##kind##Descriptor, (Descriptor * *out), *out = new Descriptor{}) \
  API(cudnnDestroy##kind##Descriptor, (Descriptor * descriptor), delete descriptor)

extern "C" size_t cudnnGetVersion() { return 92400; }
extern "C" size_t cudnnGetCudartVersion() { return 13000; }
extern "C" const char* cudnnGetErrorString(int) { return "not supported by the mock"; }
API(cudnnGetProperty, (int which, int* value), *value = which == 0 ? 9 : which == 1 ? 24 : 0)
API(cudnnCreate, (void** out), *out = &handle)
API(cudnnDestroy, (void*))
API(cudnnSetStream, (void*, void*))

DESCRIPTOR(Tensor)
DESCRIPTOR(Filter)
DESCRIPTOR(Dropout)
DESCRIPTOR(RNN)
DESCRIPTOR(RNNData)
API(cudnnSetTensorNdDescriptor, ())
API(cudnnSetFilterNdDescriptor, ())
API(cudnnSetDropoutDescriptor, ())
API(cudnnSetRNNDataDescriptor, ())
API(cudnnGetTensorNdDescriptor,
    (Descriptor * d, int, int* type, int* rank, int* sizes, int* strides), *type = d->type;
    *rank = 3; std::ranges::copy(std::initializer_list{1, d->rows, d->columns}, sizes);
    std::ranges::copy(std::initializer_list{d->rows * d->columns, d->columns, 1}, strides))
API(cudnnSetRNNDescriptor_v8,
    (Descriptor * d, int, int cell, int, int both_ways, int, int type, int, int, int input,
     int hidden, int output, int layers),
    *d = {type,
          cell == 2   ? 4
          : cell == 3 ? 3
                      : 1,
          1 + both_ways, input, hidden, output, layers})
API(cudnnGetRNNWeightSpaceSize, (void*, Descriptor* d, size_t* bytes),
    *bytes = d->BiasOffset(d->layers * d->directions, 0))
API(cudnnGetRNNWeightParams,
    (void*, Descriptor* d, int layer, size_t, char* space, int id, Descriptor* matrix,
     char** matrix_at, Descriptor* bias, char** bias_at),
    if (matrix) * matrix = d->Matrix(layer, id);
    if (matrix_at) * matrix_at = space + d->MatrixOffset(layer, id);
    if (bias) * bias = {.type = d->type, .rows = d->hidden, .columns = 1};
    if (bias_at) * bias_at = space + d->BiasOffset(layer, id))
