#include "frame.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "driver.h"

namespace torch2jax {
namespace {

namespace ffi = xla::ffi;

// These references are never released: handlers can run until the process ends.
struct {
  PyObject* tensor_type = nullptr;
  PyObject* from_capsule = nullptr;
  const dl::ExchangeApi* api = nullptr;
  PyObject *version = nullptr, *is_neg = nullptr, *is_conj = nullptr, *copy = nullptr;
} converter;

struct ElementType {
  dl::DataType dl;
  const char* float8 = nullptr;  // Travels as uint8, since older torch has no DLPack code for it.
};

ElementType Describe(ffi::DataType dtype) {
  switch (static_cast<XLA_FFI_DataType>(dtype)) {
      // clang-format off
    case XLA_FFI_DataType_PRED: return {{dl::kBool, 8, 1}};
    case XLA_FFI_DataType_S8: return {{dl::kInt, 8, 1}};
    case XLA_FFI_DataType_S16: return {{dl::kInt, 16, 1}};
    case XLA_FFI_DataType_S32: return {{dl::kInt, 32, 1}};
    case XLA_FFI_DataType_S64: return {{dl::kInt, 64, 1}};
    case XLA_FFI_DataType_U8: return {{dl::kUInt, 8, 1}};
    case XLA_FFI_DataType_U16: return {{dl::kUInt, 16, 1}};
    case XLA_FFI_DataType_U32: return {{dl::kUInt, 32, 1}};
    case XLA_FFI_DataType_U64: return {{dl::kUInt, 64, 1}};
    case XLA_FFI_DataType_F16: return {{dl::kFloat, 16, 1}};
    case XLA_FFI_DataType_F32: return {{dl::kFloat, 32, 1}};
    case XLA_FFI_DataType_F64: return {{dl::kFloat, 64, 1}};
    case XLA_FFI_DataType_BF16: return {{dl::kBfloat, 16, 1}};
    case XLA_FFI_DataType_C64: return {{dl::kComplex, 64, 1}};
    case XLA_FFI_DataType_C128: return {{dl::kComplex, 128, 1}};
    case XLA_FFI_DataType_F8E5M2: return {{dl::kUInt, 8, 1}, "float8_e5m2"};
    case XLA_FFI_DataType_F8E4M3FN: return {{dl::kUInt, 8, 1}, "float8_e4m3fn"};
    case XLA_FFI_DataType_F8E5M2FNUZ: return {{dl::kUInt, 8, 1}, "float8_e5m2fnuz"};
    case XLA_FFI_DataType_F8E4M3FNUZ: return {{dl::kUInt, 8, 1}, "float8_e4m3fnuz"};
    case XLA_FFI_DataType_F8E8M0FNU: return {{dl::kUInt, 8, 1}, "float8_e8m0fnu"};
    default: throw std::invalid_argument("XLA passed a buffer whose dtype torch does not have");
      // clang-format on
  }
}

// A consumer renames the capsule; if none did, the loan is still ours to end.
void DropUnusedCapsule(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    auto* managed = static_cast<dl::Managed*>(PyCapsule_GetPointer(capsule, "dltensor"));
    managed->deleter(managed);
  }
}

bool Ask(PyObject* tensor, PyObject* method) {
  return Checked(PyObject_CallMethodObjArgs(tensor, method, nullptr)).is(Py_True);
}

// What torch says of an ordinary tensor, if it has the device, dtype and shape of `buffer`.
std::optional<dl::Tensor> Matching(PyObject* object, const ffi::AnyBuffer& buffer,
                                   dl::Device device) {
  if (converter.api == nullptr ||
      reinterpret_cast<PyObject*>(Py_TYPE(object)) != converter.tensor_type) {
    return std::nullopt;
  }
  dl::Tensor tensor;
  if (converter.api->describe(object, &tensor) != 0) {
    PyErr_Clear();  // Sparse, say. The Python path copies it or explains why not.
    return std::nullopt;
  }
  ElementType type = Describe(buffer.element_type());
  auto dims = buffer.dimensions();
  bool same_device = tensor.device.type == device.type &&
                     (device.type == dl::kCpu || tensor.device.index == device.index);
  bool same_dtype = !type.float8 && tensor.dtype.code == type.dl.code &&
                    tensor.dtype.bits == type.dl.bits && tensor.dtype.lanes == 1;
  bool same_shape = std::equal(dims.begin(), dims.end(), tensor.shape, tensor.shape + tensor.rank);
  if (tensor.data == nullptr || !same_device || !same_dtype || !same_shape) return std::nullopt;
  return tensor;
}

// The address of the tensor's data if that is dense and in row-major order, or else null.
void* DenseData(const dl::Tensor& tensor) {
  int64_t stride = 1;
  for (int32_t i = tensor.rank; i-- > 0;) {
    if (tensor.shape[i] > 1 && tensor.strides[i] != stride) return nullptr;
    stride *= tensor.shape[i];
  }
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

// DLPack cannot express torch's lazy negation and conjugation.
bool IsLazy(PyObject* object, const dl::Tensor& tensor) {
  return Ask(object, converter.is_neg) ||
         (tensor.dtype.code == dl::kComplex && Ask(object, converter.is_conj));
}

// Copies between dense buffers, without making a tensor. On a GPU the copy is queued after the
// call's kernels. Returns false, having done nothing, if torch should copy.
bool TryCopyBytes(void* to, const void* from, size_t bytes, dl::Device device) {
  if (bytes == 0 || to == from) return true;
  if (device.type == dl::kCuda) {
    // The function may have selected another GPU, whose default stream would be the wrong one.
    return driver::IsCurrentDevice(device.index) &&
           driver::Get().copy(to, from, bytes, driver::kDefaultStream) == 0;
  }
  // Above this size torch's multi-threaded copy, which also drops the GIL, beats memcpy.
  if (device.type != dl::kCpu || bytes > 256 * 1024) return false;
  std::memmove(to, from, bytes);
  return true;
}

}  // namespace

void SetConverter(nb::handle tensor_type, nb::handle exchange_api, nb::handle from_capsule) {
  converter.tensor_type = tensor_type.inc_ref().ptr();
  converter.from_capsule = from_capsule.inc_ref().ptr();
  converter.version = PyUnicode_InternFromString("_version");
  converter.is_neg = PyUnicode_InternFromString("is_neg");
  converter.is_conj = PyUnicode_InternFromString("is_conj");
  converter.copy = PyUnicode_InternFromString("copy_");
  converter.api = nullptr;
  if (PyCapsule_IsValid(exchange_api.ptr(), "dlpack_exchange_api")) {
    auto* api = static_cast<const dl::ExchangeApi*>(
        PyCapsule_GetPointer(exchange_api.ptr(), "dlpack_exchange_api"));
    if (api->version.major == 1 && api->describe != nullptr) converter.api = api;
  }
}

bool IsViewOf(PyObject* object, const ffi::AnyBuffer& buffer, dl::Device device) {
  std::optional<dl::Tensor> tensor = Matching(object, buffer, device);
  // `x.data = x.conj()` would change a complex tensor's values and nothing that is checked here.
  return tensor && tensor->dtype.code != dl::kComplex && buffer.untyped_data() != nullptr &&
         DenseData(*tensor) == buffer.untyped_data();
}

bool ReadLayout(nb::handle object, std::vector<int64_t>& words) {
  dl::Tensor tensor;
  if (converter.api == nullptr || converter.api->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  words.clear();
  words.push_back(reinterpret_cast<int64_t>(tensor.data) + tensor.byte_offset);
  words.push_back(tensor.dtype.code << 8 | tensor.dtype.bits);
  words.insert(words.end(), tensor.shape, tensor.shape + tensor.rank);
  words.insert(words.end(), tensor.strides, tensor.strides + tensor.rank);
  return true;
}

Frame::Frame(const ffi::RemainingArgs& args, const ffi::RemainingRets& rets, dl::Device device,
             void* stream, int64_t num_devices, int64_t run_id)
    : device(device),
      stream(reinterpret_cast<uintptr_t>(stream)),
      num_devices(num_devices),
      run_id(run_id),
      ledger_(Ledger::Make()),
      num_inputs_(args.size()),
      num_outputs_(rets.size()) {
  for (size_t i = 0; i < num_inputs_; ++i) ledger_->Add(args.get<ffi::AnyBuffer>(i).value());
  for (size_t i = 0; i < num_outputs_; ++i) ledger_->Add(*rets.get<ffi::AnyBuffer>(i).value());
}

Ledger& Frame::ledger() const {
  if (!ledger_) throw std::runtime_error("this call has ended, and its buffers are gone");
  return *ledger_;
}

void Frame::UseLedger(Ledger::Owner other) {
  other->Clear();
  for (size_t i = 0; i < ledger().size(); ++i) other->Add(ledger()[i].buffer());
  ledger_ = std::move(other);
}

Loan& Frame::OutputLoan(size_t index) const {
  if (index >= num_outputs_) throw nb::index_error("no such output");
  return ledger()[num_inputs_ + index];
}

nb::object Frame::Lend(Loan& loan) const {
  ElementType type = Describe(loan.buffer().element_type());
  // All of XLA's CPU devices are torch's one "cpu".
  dl::Device place{device.type, device.type == dl::kCpu ? 0 : device.index};
  if (converter.api != nullptr && type.float8 == nullptr) {
    void* tensor = nullptr;
    // torch ends the loan, even if it fails.
    if (converter.api->import_managed(loan.Open(place, type.dl), &tensor) != 0) {
      throw nb::python_error();
    }
    return nb::steal(static_cast<PyObject*>(tensor));
  }
  nb::object capsule =
      Checked(PyCapsule_New(loan.OpenLegacy(place, type.dl), "dltensor", DropUnusedCapsule));
  nb::object float8 = type.float8 ? nb::object(nb::str(type.float8)) : nb::none();
  return nb::handle(converter.from_capsule)(capsule, float8);
}

nb::tuple Frame::Inputs() const {
  auto tensors = nb::steal<nb::tuple>(Checked(PyTuple_New(num_inputs_)).release());
  for (size_t i = 0; i < num_inputs_; ++i) {
    PyTuple_SetItem(tensors.ptr(), i, Lend(ledger()[i]).release().ptr());
  }
  return tensors;
}

nb::object Frame::Output(size_t index) const { return Lend(OutputLoan(index)); }

int64_t Frame::FirstWritten(nb::tuple tensors) {
  int64_t index = 0;
  for (nb::handle tensor : tensors) {
    if (PyObject_IsTrue(Checked(PyObject_GetAttr(tensor.ptr(), converter.version)).ptr())) {
      return index;
    }
    ++index;
  }
  return -1;
}

bool Frame::Store(nb::list tensors) const {
  if (tensors.size() != num_outputs_) throw std::invalid_argument("wrong number of outputs");
  bool all = true;
  for (size_t i = 0; i < num_outputs_; ++i) {
    nb::object tensor = tensors[i];
    if (tensor.is_none()) continue;
    if (nb::isinstance<nb::bytes>(tensor) ? StoreBytes(tensor, i) : StoreOne(tensor, i)) {
      tensors[i] = nb::none();
    } else {
      all = false;
    }
  }
  return all;
}

bool Frame::StoreBytes(nb::handle object, size_t index) const {
  const ffi::AnyBuffer& buffer = OutputLoan(index).buffer();
  auto bytes = nb::borrow<nb::bytes>(object);
  if (device.type != dl::kCpu || bytes.size() != buffer.size_bytes()) {
    throw std::invalid_argument("these bytes do not fit their output");
  }
  std::copy_n(bytes.c_str(), bytes.size(), static_cast<char*>(buffer.untyped_data()));
  return true;
}

bool Frame::StoreOne(nb::handle object, size_t index) const {
  const ffi::AnyBuffer& buffer = OutputLoan(index).buffer();
  std::optional<dl::Tensor> tensor = Matching(object.ptr(), buffer, device);
  if (!tensor) return false;
  void* data = IsLazy(object.ptr(), *tensor) ? nullptr : DenseData(*tensor);
  if (!data || !TryCopyBytes(buffer.untyped_data(), data, buffer.size_bytes(), device)) {
    Checked(PyObject_CallMethodObjArgs(Output(index).ptr(), converter.copy, object.ptr(), nullptr));
  }
  return true;
}

nb::list Frame::OnLoan() const {
  nb::list addresses;
  for (size_t i = 0; ledger().open_loans() > 0 && i < ledger().size(); ++i) {
    const Loan& loan = ledger()[i];
    if (loan.open() && loan.buffer().element_count() > 0) {
      addresses.append(reinterpret_cast<uintptr_t>(loan.buffer().untyped_data()));
    }
  }
  return addresses;
}

}  // namespace torch2jax
