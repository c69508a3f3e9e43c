#include "fast_path.h"

#include <utility>

#include "views.h"

namespace torch2jax::fast_path {

nb::object Run(Frame& frame, const registry::FastPath& path) {
  // The registry only borrows these, and another thread may replace them during the call.
  nb::object function = nb::borrow(path.function), owner = nb::borrow(path.views);
  Views& idle = *nb::inst_ptr<Views>(owner);
  Views views = std::exchange(idle, Views());  // A call that overlaps this one makes its own.
  {
    nb::tuple inputs = views.Lend(frame);
    nb::object result = Checked(PyObject_Call(function.ptr(), inputs.ptr(), nullptr));
    bool stored = Frame::FirstWritten(inputs) < 0 && frame.Store(nb::cast<nb::list>(result));
    if (!stored) return nb::make_tuple(inputs, result);
  }
  if (views.Recall(frame)) std::swap(idle, views);
  return nb::none();
}

}  // namespace torch2jax::fast_path
