#include "call.h"

#include <utility>
#include <vector>

#include "fast_path.h"
#include "replay.h"
#include "watch.h"

namespace torch2jax {
namespace {

// Enough for a key that is held down. A step that fails for a reason of its own gives up then.
constexpr int kAttempts = 8;

// Never released: handlers can run until the process ends.
struct Hooks {
  nb::handle refuse_computations, restore_computations, is_grad_enabled, adopt_settings;
  nb::handle caller_state, pristine_state, gpu_scope, deliver_interrupt;
  std::vector<nb::handle> thread_settings;
  nb::handle enter, leave, run, resume, settle;  // The names of methods.
};
auto& hooks = *new Hooks;

bool Holds(nb::handle question) {
  return PyObject_IsTrue(Checked(PyObject_CallNoArgs(question.ptr())).ptr());
}

bool ThreadIsPristine() {
  for (nb::handle question : hooks.thread_settings) {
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
  Call(Frame& frame, const registry::Entry& entry)
      : frame_(&frame), runner_(nb::borrow(entry.runner)), fast_path_(entry.fast_path) {
    // Python code runs before the fast path does, and may withdraw it.
    held_[0] = nb::borrow(fast_path_.function);
    held_[1] = nb::borrow(fast_path_.views);
    held_[2] = nb::borrow(fast_path_.watched);
  }
  ~Call() { frame_->Close(); }

  // Returns whether the fast path is a CUDA graph, and has served the call. That needs none of the
  // thread's settings.
  bool Replay() {
    if (!fast_path_.function || !nb::isinstance<replay::Replayer>(fast_path_.function))
      return false;
    auto* replayer = nb::inst_ptr<replay::Replayer>(std::exchange(fast_path_.function, {}));
    bool replayed = false;
    Attempt([&] {
      if (!ClosureIsUnchanged()) return;
      // Making a scope sets up what other GPUs' calls need in this run of the program.
      thread_local std::optional<std::pair<int64_t, int32_t>> latest;
      std::pair now{frame_->run_id, frame_->device.index};
      if (frame_->num_devices > 1 && std::exchange(latest, now) != now) GpuScope();
      replayed = replayer->TryReplay(*frame_);
    });
    return replayed;
  }

  std::optional<std::string> Serve() {
    Prepare();
    if (!error_) Attempt([&] { Run(); });
    if (error_ || frame_->HasLoans()) Settle();
    Restore();
    if (!error_) return std::nullopt;
    Insist([&] {
      // A signal that is raised from Python would be handled before that code had returned.
      if (hooks.deliver_interrupt(error_).is(Py_True)) PyErr_SetInterrupt();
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

  static nb::object Method(nb::handle object, nb::handle name, nb::handle a = {},
                           nb::handle b = {}) {
    return Checked(PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), a.ptr(), b.ptr(), nullptr));
  }

  // The fast path does without a Python object for the frame.
  nb::handle PythonFrame() {
    if (!python_frame_) {
      python_frame_ = nb::cast(std::move(*frame_));
      frame_ = nb::inst_ptr<Frame>(python_frame_);
    }
    return python_frame_;
  }

  nb::object GpuScope() const {
    return hooks.gpu_scope(frame_->device.index, frame_->stream, frame_->num_devices,
                           frame_->run_id);
  }

  // Making a scope only reads the thread's state. So no state is changed before it is on record.
  void Prepare() {
    Insist([&] {
      if (!ThreadIsPristine()) caller_ = hooks.caller_state();
    });
    if (caller_) Insist([&] { Method(caller_, hooks.enter); });
    if (frame_->device.type == dl::kCpu) return;
    Insist([&] { gpu_ = GpuScope(); });
    if (gpu_) Insist([&] { Method(gpu_, hooks.enter); });
  }

  bool ClosureIsUnchanged() const {
    PyObject* watched = fast_path_.watched.ptr();
    return watch::Unchanged(PyTuple_GetItem(watched, 0), PyTuple_GetItem(watched, 1));
  }

  void Run() {
    if (!fast_path_.function || !ClosureIsUnchanged()) {
      Method(runner_, hooks.run, PythonFrame());
    } else if (nb::object rest = fast_path::Run(*frame_, fast_path_); !rest.is_none()) {
      Method(runner_, hooks.resume, PythonFrame(), rest);
    }
  }

  // Gets XLA's buffers back, and words the error. The runner may absorb it, or find one of its own.
  void Settle() {
    Insist([&] {
      nb::object message =
          Method(runner_, hooks.settle, PythonFrame(), error_ ? error_ : nb::none());
      if (message.is_none()) {
        error_.reset();
        return;
      }
      message_ = nb::str(message).c_str();
      if (!error_) error_ = nb::none();
    });
  }

  void Restore() {
    if (frame_->interrupted && !caller_) caller_ = nb::borrow(hooks.pristine_state);
    if (gpu_) Insist([&] { Method(gpu_, hooks.leave); });
    if (caller_) Insist([&] { Method(caller_, hooks.leave); });
  }

  Frame* frame_;
  nb::object runner_, held_[3];
  registry::FastPath fast_path_;
  nb::object python_frame_, caller_, gpu_;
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
  if (std::exchange(latest_run, run_id) != run_id) hooks.adopt_settings();
}

}  // namespace

void SetCallHooks(nb::handle source) {
  auto take = [&](const char* name) { return nb::getattr(source, name).release(); };
  hooks.refuse_computations = take("refuse_computations");
  hooks.restore_computations = take("restore_computations");
  hooks.is_grad_enabled = take("is_grad_enabled");
  hooks.adopt_settings = take("adopt_settings");
  hooks.caller_state = take("caller_state");
  hooks.pristine_state = take("pristine_state");
  hooks.gpu_scope = take("gpu_scope");
  hooks.deliver_interrupt = take("deliver_interrupt");
  hooks.thread_settings.clear();
  for (nb::handle question : take("thread_settings")) hooks.thread_settings.push_back(question);
  hooks.enter = PyUnicode_InternFromString("enter");
  hooks.leave = PyUnicode_InternFromString("leave");
  hooks.run = PyUnicode_InternFromString("run");
  hooks.resume = PyUnicode_InternFromString("resume");
  hooks.settle = PyUnicode_InternFromString("settle");
}

std::optional<std::string> ServeCall(Frame frame, const registry::Entry& entry, bool xla_thread) {
  Call call(frame, entry);
  if (call.Replay()) return std::nullopt;
  ComputationsRefused refused;
  if (xla_thread) AdoptSettings(frame.run_id);
  return call.Serve();
}

}  // namespace torch2jax
