#include "views.h"

#include <utility>

namespace torch2jax {
namespace {

// Never released: handlers can run until the process ends.
struct {
  nb::handle storage_of, storage_users, weak_references, requires_grad;
} hooks;

long Count(nb::handle function, nb::handle argument) {
  return PyLong_AsLong(
      Checked(PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr)).ptr());
}

}  // namespace

void Views::SetHooks(nb::handle storage_of, nb::handle storage_users, nb::handle weak_references) {
  hooks = {storage_of.inc_ref(), storage_users.inc_ref(), weak_references.inc_ref(),
           PyUnicode_InternFromString("requires_grad")};
}

void Views::View::Reset(nb::object tensor) {
  if (tensor_.is_valid() && !PyObject_GC_IsTracked(tensor_.ptr())) PyObject_GC_Track(tensor_.ptr());
  storage_.reset();
  tensor_ = std::move(tensor);
}

bool Views::View::Keep(const Loan& loan, dl::Device device) {
  PyObject* tensor = tensor_.ptr();
  if (hooks.storage_of.is_none() || Py_REFCNT(tensor) != 1 || !loan.open() ||
      !IsViewOf(tensor, loan.buffer(), device)) {
    return false;
  }
  // The open loan shows that the storage which this names is still alive.
  if (!storage_.is_valid()) storage_ = hooks.storage_of(tensor_);
  bool as_new = Count(hooks.storage_users, storage_) == 1 &&
                Count(hooks.weak_references, tensor_) == 0 &&
                Checked(PyObject_GetAttr(tensor, hooks.requires_grad.ptr())).is(Py_False) &&
                PyDict_Size(Checked(PyObject_GenericGetDict(tensor, nullptr)).ptr()) == 0;
  if (as_new) PyObject_GC_UnTrack(tensor);
  return as_new;
}

nb::object Views::Call(Frame& frame, nb::handle function, bool is_bare) {
  Views views = std::exchange(*this, Views());  // A call that overlaps this one makes its own.
  {
    nb::tuple inputs = views.Lend(frame);
    nb::object result =
        is_bare ? Checked(PyObject_Call(function.ptr(), inputs.ptr(), nullptr)) : function(inputs);
    bool stored = Frame::FirstWritten(inputs) < 0 &&
                  (is_bare ? frame.StoreOne(result, 0) : frame.Store(nb::cast<nb::list>(result)));
    if (!stored) return nb::make_tuple(inputs, result);
  }
  if (views.Recall(frame)) std::swap(*this, views);
  return {};
}

nb::tuple Views::Lend(Frame& frame) {
  size_t count = frame.num_inputs();
  if (ledger_) {
    frame.UseLedger(std::move(ledger_));
  } else {
    views_ = std::vector<View>(count);
  }
  auto tensors = nb::steal<nb::tuple>(Checked(PyTuple_New(count)).release());
  for (size_t i = 0; i < count; ++i) {
    View& view = views_.at(i);
    Loan& loan = frame.ledger()[i];
    if (!view.tensor() || !loan.IsCurrent()) {
      view.Reset();
      view.Reset(frame.Lend(loan));
    }
    PyTuple_SetItem(tensors.ptr(), i, view.tensor().inc_ref().ptr());
  }
  return tensors;
}

bool Views::Recall(Frame& frame) {
  int kept = 0;
  for (size_t i = 0; i < views_.size(); ++i) {
    if (views_[i].Keep(frame.ledger()[i], frame.device)) {
      ++kept;
    } else {
      views_[i].Reset();
    }
  }
  if (frame.ledger().open_loans() != kept) return false;
  ledger_ = frame.TakeLedger();
  return true;
}

}  // namespace torch2jax
