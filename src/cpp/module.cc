// The Python module `torch2jax._core`. `_core.pyi` describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "call.h"
#include "frame.h"
#include "handlers.h"
#include "registry.h"
#include "replay.h"
#include "views.h"
#include "watch.h"

namespace nb = nanobind;
using torch2jax::Frame;

NB_MODULE(_core, m) {
  // Frames and targets can be held by XLA's threads when the interpreter ends.
  nb::set_leak_warnings(false);

  auto capsule = [](XLA_FFI_Handler* handler) {
    return nb::capsule(reinterpret_cast<void*>(handler));
  };
  nb::dict handlers;
  handlers["cpu"] = capsule(torch2jax::CpuHandler);
  handlers["CUDA"] = capsule(torch2jax::CudaHandler);
  handlers["ROCM"] = capsule(torch2jax::RocmHandler);
  m.attr("handlers") = handlers;
  m.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);

  nb::class_<Frame>(m, "Frame")
      .def_prop_ro("on_cpu", [](const Frame& f) { return f.device.type == torch2jax::dl::kCpu; })
      .def_prop_ro("ordinal", [](const Frame& f) { return f.device.index; })
      .def_ro("stream", &Frame::stream)
      .def_ro("num_devices", &Frame::num_devices)
      .def_rw("handles", &Frame::handles)
      .def_rw("interrupted", &Frame::interrupted)
      .def("inputs", &Frame::Inputs)
      .def("output", &Frame::Output)
      .def("store", &Frame::Store)
      .def("lent", &Frame::Lent);

  nb::class_<torch2jax::Views>(m, "Views").def(nb::init<>());
  torch2jax::replay::Bind(m);

  m.def("first_written", &Frame::FirstWritten);
  m.def("set_converter", &torch2jax::SetConverter, nb::arg("tensor_type"),
        nb::arg("exchange_api").none(), nb::arg("from_capsule"));
  m.def("add_target", &torch2jax::registry::Add);
  m.def("remove_target", &torch2jax::registry::Remove);
  m.def("find_target", [](std::string_view name) {
    nb::handle runner = torch2jax::registry::Find(name).runner;
    return runner ? nb::borrow(runner) : nb::none();
  });
  m.def("set_fast_path", [](std::string_view name, nb::handle runner, int32_t ordinal,
                            uintptr_t stream, nb::handle function,
                            nb::handle_t<torch2jax::Views> views, nb::tuple watched) {
    torch2jax::registry::SetFastPath(name, runner, {ordinal, stream}, {function, views, watched});
  });
  m.def("clear_fast_paths", &torch2jax::registry::ClearFastPaths);
  m.def("set_call_hooks", &torch2jax::SetCallHooks);
  m.def("set_view_hooks", &torch2jax::Views::SetHooks, nb::arg().none(), nb::arg(), nb::arg());
  m.def("refuse_after_exit", &torch2jax::RefuseAfterExit);
  m.def("refuse_after_fork", &torch2jax::RefuseAfterFork);
  m.def("call_counts", [] {
    torch2jax::CallCounts counts = torch2jax::EndedCalls();
    return nb::make_tuple(counts.succeeded, counts.failed);
  });
  m.def("active_calls", &torch2jax::ActiveCalls);
  m.def("read_watched", &torch2jax::watch::Read);
  m.def("watched_unchanged", &torch2jax::watch::Unchanged);
}
