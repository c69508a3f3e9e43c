// Stream capture and graph launches, as "Creating a Graph Using Stream Capture" in CUDA's
// programming guide describes them. All of the mock's streams but the default one are non-blocking,
// so work on any stream outside the capture is done at once, and left out of the graph.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "machine.h"

namespace mock {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Stream*> streams;  // The first began the capture. The others waited for its events.
  std::vector<Work> nodes;
  bool invalid = false;
};

namespace {

using Graph = std::vector<Work>;

std::recursive_mutex mutex;
auto& captures = *new std::vector<Capture*>;  // Those under way.
std::atomic<int> under_way;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Capture* Find(unsigned long long id) {
  auto found = std::ranges::find(captures, id, &Capture::id);
  return found == captures.end() ? nullptr : *found;
}

Error Invalidate(Capture* capture, Error error) {
  capture->invalid = true;
  return error;
}

Error Begin(Stream* stream, cudaStreamCaptureMode mode) {
  static unsigned long long ids = 0;
  std::lock_guard lock(mutex);
  if (stream == Resolve(nullptr)) return kCaptureUnsupported;
  if (stream->capture) return kIllegalState;
  stream->capture = captures.emplace_back(new Capture{.id = ++ids, .mode = mode});
  stream->capture->streams = {stream};
  ++under_way;
  return kOk;
}

Error End(Stream* stream, Graph** graph) {
  std::lock_guard lock(mutex);
  *graph = nullptr;
  Capture* capture = stream->capture;
  if (!capture) return kIllegalState;
  if (capture->streams[0] != stream) return Invalidate(capture, kCaptureUnmatched);
  Error error = capture->invalid ? kCaptureInvalidated : kOk;
  for (Stream* member : capture->streams) {
    for (size_t id = 0; id < member->captured.size() && !error; ++id) {
      if (id >= stream->captured.size() || stream->captured[id] < member->captured[id]) {
        error = kCaptureUnjoined;
      }
    }
  }
  for (Stream* member : capture->streams) member->capture = nullptr, member->captured.clear();
  if (!error) *graph = new Graph(std::move(capture->nodes));
  std::erase(captures, capture);
  --under_way;
  delete capture;
  return error;
}

Error Launch(const Graph* graph, Stream* stream) {
  if (!computing) return kOk;
  for (const Work& node : *graph) {
    try {
      Enqueue(stream, node);
    } catch (const std::exception& error) {
      Report(std::string("a graph failed: ") + error.what());
      return kLaunchFailed;
    }
  }
  return kOk;
}

cudaStreamCaptureStatus Status(const Stream* stream) {
  if (!stream->capture) return cudaStreamCaptureStatusNone;
  return stream->capture->invalid ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
}

}  // namespace

void Enqueue(Stream* stream, const Work& work) {
  if (!stream->capture) return work(stream);
  std::lock_guard lock(mutex);
  stream->capture->nodes.push_back(work);
  stream->captured.resize(std::max<size_t>(stream->captured.size(), stream->id + 1));
  ++stream->captured[stream->id];
}

Error CheckLaunch(const Stream* stream) {
  return stream->capture && stream->capture->invalid ? kCaptureInvalidated : kOk;
}

Error CheckUnsafeCall() {
  if (!under_way || thread_mode == cudaStreamCaptureModeRelaxed) return kOk;
  std::lock_guard lock(mutex);
  for (Capture* capture : captures) {
    bool forbids = capture->thread == std::this_thread::get_id()
                       ? capture->mode != cudaStreamCaptureModeRelaxed
                       : capture->mode == cudaStreamCaptureModeGlobal &&
                             thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return Invalidate(capture, kCaptureUnsupported);
  }
  return kOk;
}

Error CheckHostWait(const Stream* stream) {
  return stream->capture ? Invalidate(stream->capture, kCaptureUnsupported) : CheckUnsafeCall();
}

Error CheckHostWait(const Event* event) {
  std::lock_guard lock(mutex);
  Capture* capture = Find(event->capture);
  return capture ? Invalidate(capture, kCapturedEvent) : CheckUnsafeCall();
}

Error CheckHostWaitForDevice(int device) {
  std::lock_guard lock(mutex);
  for (Capture* capture : captures) {
    if (capture->streams[0]->device == device) return Invalidate(capture, kCaptureUnsupported);
  }
  return CheckUnsafeCall();
}

bool RecordInCapture(Event* event, const Stream* stream) {
  event->capture = stream->capture ? stream->capture->id : 0;
  if (event->capture) event->clock = stream->captured;
  return event->capture;
}

Error WaitInCapture(Stream* stream, const Event* event) {
  std::lock_guard lock(mutex);
  Capture* capture = Find(event->capture);
  if (stream->capture && stream->capture != capture) {
    return Invalidate(stream->capture, kCaptureIsolation);
  }
  if (!capture) return kOk;  // It has ended.
  if (stream == Resolve(nullptr)) return Invalidate(capture, kCaptureImplicit);
  if (!std::exchange(stream->capture, capture)) capture->streams.push_back(stream);
  Join(stream->captured, event->clock);
  return kOk;
}

}  // namespace mock

using namespace mock;

#define RUNTIME(name, parameters, ...)                       \
  cudaError_t name parameters {                              \
    MOCK_COUNT();                                            \
    Error error = (__VA_ARGS__);                             \
    return cudaError_t(error ? LastError() = error : error); \
  }

RUNTIME(cudaStreamBeginCapture, (cudaStream_t stream, cudaStreamCaptureMode mode),
        Begin(Resolve(stream), mode))
RUNTIME(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph),
        End(Resolve(stream), (Graph**)graph))
RUNTIME(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* status),
        *status = Status(Resolve(stream)), kOk)
RUNTIME(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode * mode),
        std::swap(*mode, thread_mode), kOk)
RUNTIME(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t*, size_t* count),
        *count = ((Graph*)graph)->size(), kOk)
RUNTIME(cudaGraphInstantiateWithFlags,
        (cudaGraphExec_t * exec, cudaGraph_t graph, unsigned long long),
        *exec = cudaGraphExec_t(new Graph(*(Graph*)graph)), kOk)
RUNTIME(cudaGraphLaunch, (cudaGraphExec_t exec, cudaStream_t stream),
        Launch((Graph*)exec, Resolve(stream)))
RUNTIME(cudaGraphDestroy, (cudaGraph_t graph), delete (Graph*)graph, kOk)
RUNTIME(cudaGraphExecDestroy, (cudaGraphExec_t exec), delete (Graph*)exec, kOk)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  const Stream* stream = Resolve(handle);
  *status = Status(stream);
  if (id && stream->capture) *id = stream->capture->id;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = CUstreamCaptureStatus(Status(Resolve(stream)));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  MOCK_COUNT();
  return CUresult(Launch((Graph*)exec, Resolve(stream)));
}
