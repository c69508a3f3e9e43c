// One custom call's buffers, as Python sees them.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "dlpack.h"
#include "loans.h"
#include "xla/ffi/api/ffi.h"

namespace torch2jax {

namespace nb = nanobind;

// Takes over the result of a CPython call, or throws the error that it set.
inline nb::object Checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Says how buffers become tensors. `exchange_api` is torch's C converter, or None;
// `from_capsule(capsule, float8_name_or_None)` covers what that cannot.
void SetConverter(nb::handle tensor_type, nb::handle exchange_api, nb::handle from_capsule);

// Whether `tensor` is an ordinary tensor over exactly this buffer.
bool IsViewOf(PyObject* tensor, const xla::ffi::AnyBuffer& buffer, dl::Device device);

// Sets `words` to a tensor's address, dtype, shape and strides. False if torch's C converter
// cannot.
bool ReadLayout(nb::handle tensor, std::vector<int64_t>& words);

class Frame {
 public:
  Frame(const xla::ffi::RemainingArgs& args, const xla::ffi::RemainingRets& rets, dl::Device device,
        void* stream, int64_t num_devices, int64_t run_id);

  // Tensors over XLA's own memory. Each is a loan that must be returned before the call ends.
  nb::tuple Inputs() const;
  nb::object Output(size_t index) const;

  // The index of the first of `tensors` that was written to in place, or -1.
  static int64_t FirstWritten(nb::tuple tensors);

  // Copies each ordinary tensor that has the device, dtype and shape of its output buffer, and puts
  // None in its place in the list. On the CPU an item may also be the buffer's bytes. Returns
  // whether that was all of them.
  bool Store(nb::list tensors) const;
  bool StoreOne(nb::handle tensor, size_t index) const;

  // Addresses of the buffers that some tensor still points at.
  nb::list OnLoan() const;
  bool HasLoans() const { return ledger_ && ledger_->open_loans() > 0; }

  // For `Views`, which carries open loans from one call to the next.
  size_t num_inputs() const { return num_inputs_; }
  Ledger& ledger() const;
  nb::object Lend(Loan& loan) const;
  void UseLedger(Ledger::Owner ledger);
  Ledger::Owner TakeLedger() { return std::move(ledger_); }

  // Called as the handler returns: a Python reference to the frame may outlive the buffers.
  void Close() { ledger_.reset(); }

  const dl::Device device;
  const uintptr_t stream;
  const int64_t num_devices;
  const int64_t run_id;  // Shared by all the calls, on all devices, in one run of a program.

  // The runner's notes on this call.
  nb::object handles = nb::none();
  bool interrupted = false;

 private:
  Loan& OutputLoan(size_t index) const;
  bool StoreBytes(nb::handle bytes, size_t index) const;

  Ledger::Owner ledger_;  // Inputs, then outputs.
  size_t num_inputs_, num_outputs_;
};

}  // namespace torch2jax
