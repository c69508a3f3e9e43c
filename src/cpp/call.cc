#include "call.h"

#include <utility>

#include "replay.h"
#include "views.h"
#include "watch.h"

namespace torch2jax {
namespace {

// Enough for a key that is held down. A step that fails for a reason of its own gives up then.
constexpr int kAttempts = 8;

// Never released: handlers can run until the process ends. What every call uses is looked up once.
struct {
  nb::handle by_name, refuse_computations, restore_computations, is_grad_enabled, thread_settings;
} hooks;

// The items of a fast path, which is a tuple. See `Runner.fast_paths`.
enum Item { kFunction, kIsBare, kViews, kProbes, kReadings, kEpoch };

bool Holds(nb::handle question) {
  return PyObject_IsTrue(Checked(PyObject_CallNoArgs(question.ptr())).ptr());
}

bool ThreadIsPristine() {
  for (nb::handle question : nb::borrow<nb::tuple>(hooks.thread_settings)) {
    if (Holds(question)) return false;
  }
  return Holds(hooks.is_grad_enabled);
}

// Clears the Python error that is set, and returns it with its traceback.
nb::object TakeError() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return nb::steal(value);
}

class Call {
 public:
  Call(Frame& frame, nb::handle runner) : frame_(&frame), runner_(nb::borrow(runner)) {
    static PyObject* name = PyUnicode_InternFromString("fast_paths");
    nb::object paths = Checked(PyObject_GetAttr(runner.ptr(), name));
    nb::tuple place = nb::make_tuple(frame.device.index, frame.stream);
    path_ = nb::borrow(PyDict_GetItem(paths.ptr(), place.ptr()));
    if (path_ && nb::cast<int64_t>(Path(kEpoch)) != fast_path_epoch) path_.reset();
  }
  ~Call() { frame_->Close(); }

  // Returns whether the fast path is a CUDA graph, and has served the call. That needs none of the
  // thread's settings.
  bool Replay() {
    if (!path_ || frame_->device.type == dl::kCpu) return false;
    if (!nb::isinstance<replay::Replayer>(Path(kFunction))) return false;
    bool replayed = false;
    Attempt([&] {
      if (!ClosureIsUnchanged()) return;
      // Making a scope sets up what other GPUs' calls need in this run of the program.
      thread_local std::optional<std::pair<int64_t, int32_t>> latest;
      std::pair now{frame_->run_id, frame_->device.index};
      if (frame_->num_devices > 1 && std::exchange(latest, now) != now) GpuScope();
      replayed = nb::inst_ptr<replay::Replayer>(Path(kFunction))->TryReplay(*frame_);
    });
    path_.reset();
    return replayed;
  }

  std::optional<std::string> Serve() {
    Prepare();
    if (!error_) Run();
    if (error_ || frame_->HasLoans()) Settle();
    Restore();
    if (!error_) return std::nullopt;
    Insist([&] {
      // A signal that is raised from Python would be handled before that code had returned.
      if (hooks.by_name["deliver_interrupt"](error_).is(Py_True)) PyErr_SetInterrupt();
    });
    return message_.value_or("torch2jax: the call was interrupted");
  }

 private:
  // Runs `step` once. If it fails, `error_` is the exception.
  template <typename Step>
  bool Attempt(const Step& step) {
    try {
      step();
      return true;
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    error_ = TakeError();
    return false;
  }

  template <typename Step>
  void Insist(const Step& step) {
    for (int i = 0; i < kAttempts && !Attempt(step); ++i) continue;
  }

  nb::handle Path(Item item) const { return PyTuple_GetItem(path_.ptr(), item); }

  // The fast path does without a Python object for the frame.
  nb::handle PythonFrame() {
    if (!python_frame_) {
      python_frame_ = nb::cast(std::move(*frame_));
      frame_ = nb::inst_ptr<Frame>(python_frame_);
    }
    return python_frame_;
  }

  nb::object GpuScope() const {
    return hooks.by_name["gpu_scope"](frame_->device.index, frame_->stream, frame_->num_devices,
                                      frame_->run_id);
  }

  // Making a scope only reads the thread's state. So no state is changed before it is on record.
  void Prepare() {
    Insist([&] {
      if (!ThreadIsPristine()) caller_ = hooks.by_name["caller_state"]();
    });
    if (caller_) Insist([&] { caller_.attr("enter")(); });
    if (frame_->device.type == dl::kCpu) return;
    Insist([&] { gpu_ = GpuScope(); });
    if (gpu_) Insist([&] { gpu_.attr("enter")(); });
  }

  bool ClosureIsUnchanged() const { return watch::Unchanged(Path(kProbes), Path(kReadings)); }

  void Run() {
    if (path_ && !ClosureIsUnchanged()) path_.reset();
    while (!Attempt([&] { path_ ? TakeFastPath() : void(runner_.attr("run")(PythonFrame())); })) {
      bool is_cured = false;
      Attempt([&] {
        nb::handle function = path_ ? Path(kFunction) : nb::handle(Py_None);
        is_cured = runner_.attr("cure")(PythonFrame(), function, error_).is(Py_True);
      });
      if (!is_cured) return;
      path_.reset();
      error_.reset();  // An error's frames hold the tensors of the attempt that failed.
    }
  }

  void TakeFastPath() {
    bool is_bare = Path(kIsBare).is(Py_True);
    nb::object rest = nb::inst_ptr<Views>(Path(kViews))->Call(*frame_, Path(kFunction), is_bare);
    if (rest) runner_.attr(is_bare ? "store_result" : "store")(PythonFrame(), *rest);
  }

  // Gets XLA's buffers back, and words the error. The runner may absorb it, or find one of its own.
  void Settle() {
    Insist([&] {
      nb::object message = runner_.attr("settle")(PythonFrame(), error_ ? error_ : nb::none());
      if (message.is_none()) {
        error_.reset();
        return;
      }
      message_ = nb::str(message).c_str();
      if (!error_) error_ = nb::none();
    });
  }

  void Restore() {
    if (frame_->interrupted && !caller_) caller_ = hooks.by_name["pristine_state"];
    if (gpu_) Insist([&] { gpu_.attr("leave")(); });
    if (caller_) Insist([&] { caller_.attr("leave")(); });
  }

  Frame* frame_;
  nb::object runner_, path_, python_frame_, caller_, gpu_;
  nb::object error_;  // The latest exception. None for a failure without one, and null for success.
  std::optional<std::string> message_;
};

// XLA is waiting for this call, so a JAX computation inside it could deadlock.
class ComputationsRefused {
 public:
  ComputationsRefused() : before_(hooks.refuse_computations(nb::handle(Py_True))) {}
  ~ComputationsRefused() {
    Py_XDECREF(
        PyObject_CallFunctionObjArgs(hooks.restore_computations.ptr(), before_.ptr(), nullptr));
  }

 private:
  nb::object before_;
};

void AdoptSettings(int64_t run_id) {
  thread_local std::optional<int64_t> latest_run;
  if (std::exchange(latest_run, run_id) != run_id) hooks.by_name["adopt_settings"]();
}

}  // namespace

void SetCallHooks(nb::dict given) {
  hooks = {given.inc_ref(), given["refuse_computations"], given["restore_computations"],
           given["is_grad_enabled"], given["thread_settings"]};
}

std::optional<std::string> ServeCall(Frame frame, nb::handle runner, bool xla_thread) {
  Call call(frame, runner);
  if (call.Replay()) return std::nullopt;
  ComputationsRefused refused;
  if (xla_thread) AdoptSettings(frame.run_id);
  return call.Serve();
}

}  // namespace torch2jax
