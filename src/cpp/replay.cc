#include "replay.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

namespace torch2jax::replay {
namespace {

using driver::kDefaultStream;

// The layout of a ticket's rows, from `make_ticket` in `_execute/autograd/tapes.py`.
constexpr size_t kTicketWords = 4, kSerialWord = 1;

void Check(int code) {
  if (code == 0) return;
  throw std::runtime_error("CUDA error " + std::to_string(code) + " while replaying a CUDA graph");
}

const xla::ffi::AnyBuffer& Buffer(const Frame& frame, size_t index) {
  return frame.ledger()[index].buffer();
}

void* Pointer(Graph::Address address) { return reinterpret_cast<void*>(address); }

void Copy(void* to, const void* from, size_t bytes) {
  if (bytes != 0 && to != from) Check(driver::Get().copy(to, from, bytes, kDefaultStream));
}

// The same wait as `CallScope` makes, in `_devices/streams.py`.
void Order(int ordinal, driver::Handle first, driver::Handle second) {
  thread_local std::map<int, driver::Handle> events;
  driver::Handle& event = events[ordinal];
  if (event == 0) Check(driver::Get().new_event(&event, driver::kEventWithoutTiming));
  nb::gil_scoped_release released;
  Check(driver::Get().record(event, first));
  Check(driver::Get().wait(second, event, 0));
}

struct Turn {
  explicit Turn(Pool& pool) : pool(pool) { pool.busy = true; }
  ~Turn() { pool.busy = false; }
  Pool& pool;
};

int64_t graphs_made = 0;
uint32_t tickets_made = 0;

}  // namespace

int64_t Pool::Claim(const Frame& frame) const {
  const auto& buffer = Buffer(frame, frame.num_inputs() - 1);
  if (waiting != 1 || latest == 0 || ticket.empty() || buffer.element_count() != ticket.size())
    return 0;
  std::vector<int32_t> given(ticket.size());
  {
    nb::gil_scoped_release released;
    Check(driver::Get().download(given.data(), buffer.untyped_data(), buffer.size_bytes(),
                                 frame.stream));
    Check(driver::Get().synchronize(frame.stream));
  }
  return given == ticket ? latest : 0;
}

Graph::Graph(const Frame& frame, driver::Handle executable,
             std::vector<std::optional<Address>> operands, std::vector<size_t> staged,
             std::vector<Address> results, std::optional<std::vector<int32_t>> ticket,
             bool keeps_activations, int64_t forward)
    : id(++graphs_made),
      executable_(executable),
      results_(std::move(results)),
      ticket_(std::move(ticket)),
      keeps_activations_(keeps_activations),
      forward_(forward) {
  for (size_t i = 0; i < frame.num_inputs(); ++i) {
    auto shape = Buffer(frame, i).dimensions();
    shapes_.emplace_back(shape.begin(), shape.end());
    bool is_staged = std::find(staged.begin(), staged.end(), i) != staged.end();
    if (operands.at(i)) (is_staged ? staged_ : fixed_).emplace_back(i, *operands[i]);
  }
}

bool Graph::Fits(const Frame& frame, int64_t forward) const {
  if (forward != forward_) return false;
  for (auto [i, address] : fixed_) {
    if (Buffer(frame, i).untyped_data() != Pointer(address)) return false;
  }
  for (size_t i = 0; i < shapes_.size(); ++i) {
    auto shape = Buffer(frame, i).dimensions();
    if (!std::equal(shape.begin(), shape.end(), shapes_[i].begin(), shapes_[i].end())) return false;
  }
  return true;
}

void Graph::Run(const Frame& frame, Pool& pool, nb::handle launch) const {
  ++pool.replays;
  pool.waiting = ticket_ ? pool.waiting + 1 : 0;
  if (ticket_) {
    pool.forward_was_called = false;
    pool.latest = keeps_activations_ ? id : 0;
    pool.ticket = *ticket_;
    // `tapes.REPLAYED` and below, so that an ordinary derivative claims no tape with it.
    int32_t serial = -2 - static_cast<int32_t>(tickets_made++ % (1u << 30));
    for (size_t i = kSerialWord; i < pool.ticket.size(); i += kTicketWords) pool.ticket[i] = serial;
  }
  // CUDA blocks when its queue is full. The queue may be waiting at a collective for a GPU whose
  // thread needs the GIL.
  nb::gil_scoped_release released;
  for (auto [i, address] : staged_) {
    Copy(Pointer(address), Buffer(frame, i).untyped_data(), Buffer(frame, i).size_bytes());
  }
  if (launch.is_none()) {
    Check(driver::Get().launch_graph(executable_, kDefaultStream));
  } else {
    nb::gil_scoped_acquire acquired;
    launch();
  }
  size_t output = frame.num_inputs();
  for (Address address : results_) {
    const auto& buffer = Buffer(frame, output++);
    Copy(buffer.untyped_data(), Pointer(address), buffer.size_bytes());
  }
  if (ticket_ && !ticket_->empty()) {
    const auto& buffer = Buffer(frame, output);
    Check(driver::Get().upload(buffer.untyped_data(), pool.ticket.data(), buffer.size_bytes(),
                               kDefaultStream));
  }
}

bool Replayer::ChecksHold() const {
  static std::vector<int64_t> now;
  for (const auto& [tensor, layout] : layouts) {
    if (!ReadLayout(tensor, now) || now != layout) return false;
  }
  nb::tuple held = checks;  // A function may release the GIL.
  for (nb::handle check : held) {
    auto part = [&](Py_ssize_t i) { return PyTuple_GetItem(check.ptr(), i); };
    nb::object value = Checked(PyObject_CallFunctionObjArgs(part(0), part(1), nullptr));
    if (!value.equal(nb::handle(part(2)))) return false;
  }
  return true;
}

bool Replayer::TryReplay(const Frame& frame) {
  if (pool->busy || (is_derivative && pool->forward_was_called)) return false;
  Turn turn(*pool);
  if (!ChecksHold() || !driver::IsCurrentDevice(frame.device.index)) return false;
  int64_t forward = reads_activations ? pool->Claim(frame) : 0;
  auto found = std::find_if(ready.begin(), ready.end(),
                            [&](const auto& graph) { return graph->Fits(frame, forward); });
  if (found == ready.end()) return false;
  std::shared_ptr<Graph> graph = *found;
  Order(frame.device.index, frame.stream, kDefaultStream);
  graph->Run(frame, *pool, nb::none());
  Order(frame.device.index, kDefaultStream, frame.stream);
  return true;
}

driver::Handle NewStream() {
  driver::Handle stream;
  Check(driver::Get().new_stream(&stream, driver::kNonBlockingStream));
  return stream;
}

void ClearMemory(Graph::Address address, size_t bytes) {
  Check(driver::Get().fill(Pointer(address), 0, bytes, kDefaultStream));
}

void Bind(nb::module_ module) {
  nb::class_<Pool>(module, "GraphPool")
      .def(nb::init<>())
      .def_rw("busy", &Pool::busy)
      .def_rw("forward_was_called", &Pool::forward_was_called)
      .def_rw("waiting", &Pool::waiting)
      .def_ro("replays", &Pool::replays)
      .def("claim", &Pool::Claim);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<const Frame&, driver::Handle, std::vector<std::optional<Graph::Address>>,
                    std::vector<size_t>, std::vector<Graph::Address>,
                    std::optional<std::vector<int32_t>>, bool, int64_t>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg())
      .def_ro("id", &Graph::id)
      .def("fits", &Graph::Fits)
      .def("run", &Graph::Run, nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<Replayer>(module, "Replayer")
      .def(nb::init<>())
      .def_rw("pool", &Replayer::pool)
      .def_rw("is_derivative", &Replayer::is_derivative)
      .def_rw("reads_activations", &Replayer::reads_activations)
      .def_rw("ready", &Replayer::ready)
      .def_rw("checks", &Replayer::checks)
      .def_rw("layouts", &Replayer::layouts)
      .def("checks_hold", &Replayer::ChecksHold);
  module.def("layout_of", [](nb::handle tensor) {
    std::vector<int64_t> words;
    return ReadLayout(tensor, words) ? std::optional(words) : std::nullopt;
  });
  module.def("new_stream", &NewStream);
  module.def("clear_memory", &ClearMemory);
}

}  // namespace torch2jax::replay
