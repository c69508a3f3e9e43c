// NCCL within one process, for XLA, which gives each GPU a thread. Each call waits for its peers.
#include <nccl.h>

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "machine.h"

using namespace mock;

namespace {

struct Message {
  std::vector<char> bytes;
  Event sent;
};

struct Clique {
  std::map<std::pair<int, int>, std::deque<Message>> mail;  // By sender and receiver.
};

struct Network {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::string, Clique> cliques;
  uint64_t ids = 0;
};
Network& network = *new Network;

thread_local int group_depth;
thread_local std::vector<std::function<void()>> deferred;

}  // namespace

struct ncclComm {
  Clique* clique;
  int rank, size, device;
};

namespace {

size_t Width(ncclDataType_t type) {
  constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}

void Send(ncclComm_t comm, int peer, const void* from, size_t bytes, cudaStream_t stream) {
  Message message{std::vector<char>(bytes), {comm->device}};
  Copy(Resolve(stream), message.bytes.data(), from, bytes);
  Record(&message.sent, Resolve(stream));
  std::lock_guard lock(network.mutex);
  comm->clique->mail[{comm->rank, peer}].push_back(std::move(message));
  network.arrived.notify_all();
}

std::vector<char> Receive(ncclComm_t comm, int peer, cudaStream_t stream) {
  std::unique_lock lock(network.mutex);
  auto& queue = comm->clique->mail[{peer, comm->rank}];
  network.arrived.wait(lock, [&] { return !queue.empty(); });
  Message message = std::move(queue.front());
  queue.pop_front();
  Wait(Resolve(stream), &message.sent);
  return message.bytes;
}

// Within a group, all sends come before any receive.
void Finish(std::function<void()> receive) {
  if (group_depth) return deferred.push_back(std::move(receive));
  receive();
}

struct Bfloat {
  Bfloat(float x)
      : bits((std::bit_cast<uint32_t>(x) + 0x7fff + (std::bit_cast<uint32_t>(x) >> 16 & 1)) >> 16) {
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

template <typename T>
void Fold(std::vector<char>& total, const std::vector<char>& part, ncclRedOp_t op) {
  auto* b = reinterpret_cast<const T*>(part.data());
  for (T* a = reinterpret_cast<T*>(total.data()); (char*)a < total.data() + total.size();
       ++a, ++b) {
    *a = op == ncclSum                  ? T(*a + *b)
         : op == ncclProd               ? T(*a * *b)
         : (op == ncclMax) == (*a < *b) ? *b
                                        : *a;
  }
}

// Each rank gets the reduction of everyone's `count` elements, from `stride` times its rank on.
void Reduce(const void* from, void* to, size_t count, size_t stride, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  for (int peer = 0; peer < comm->size; ++peer) {
    Send(comm, peer, (const char*)from + peer * stride * Width(type), count * Width(type), stream);
  }
  Finish([=] {
    constexpr decltype(&Fold<float>) folds[] = {
        Fold<int8_t>,   Fold<uint8_t>,  Fold<int32_t>, Fold<uint32_t>, Fold<int64_t>,
        Fold<uint64_t>, Fold<_Float16>, Fold<float>,   Fold<double>,   Fold<Bfloat>};
    std::vector<char> total = Receive(comm, 0, stream);
    for (int peer = 1; peer < comm->size; ++peer)
      folds[type](total, Receive(comm, peer, stream), op);
    Copy(Resolve(stream), to, total.data(), total.size());
  });
}

void ReceiveInto(void* to, ncclComm_t comm, int peer, cudaStream_t stream) {
  Finish([=] {
    std::vector<char> bytes = Receive(comm, peer, stream);
    Copy(Resolve(stream), to, bytes.data(), bytes.size());
  });
}

}  // namespace

#define API(name, parameters, ...) \
  ncclResult_t name parameters {   \
    MOCK_COUNT();                  \
    __VA_ARGS__;                   \
    return ncclSuccess;            \
  }

const char* ncclGetErrorString(ncclResult_t) { return "not supported by the mock"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
API(ncclGetVersion, (int* version), *version = NCCL_VERSION_CODE)
API(ncclGetUniqueId, (ncclUniqueId * id), std::lock_guard lock(network.mutex); *id = {};
    std::to_string(++network.ids).copy(id->internal, sizeof id->internal))
API(ncclCommInitRank, (ncclComm_t * comm, int size, ncclUniqueId id, int rank),
    std::lock_guard lock(network.mutex);
    *comm = new ncclComm{&network.cliques[id.internal], rank, size, CurrentDevice()})
API(ncclCommInitRankConfig, (ncclComm_t * comm, int size, ncclUniqueId id, int rank, ncclConfig_t*),
    ncclCommInitRank(comm, size, id, rank))
API(ncclCommInitRankScalable,
    (ncclComm_t * comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*),
    ncclCommInitRank(comm, size, ids[0], rank))
API(ncclCommDestroy, (ncclComm_t))
API(ncclCommRegister, (const ncclComm_t, void* buffer, size_t, void** handle), *handle = buffer)
API(ncclCommDeregister, (const ncclComm_t, void*))
API(ncclCommAbort, (ncclComm_t))
API(ncclCommGetAsyncError, (ncclComm_t, ncclResult_t* error), *error = ncclSuccess)
API(ncclCommCount, (const ncclComm_t comm, int* size), *size = comm->size)
API(ncclCommUserRank, (const ncclComm_t comm, int* rank), *rank = comm->rank)
API(ncclCommCuDevice, (const ncclComm_t comm, int* device), *device = comm->device)
API(ncclGroupStart, (), ++group_depth)
API(ncclGroupEnd, (),
    if (--group_depth == 0) for (auto& receive : std::exchange(deferred, {})) receive())
API(ncclSend,
    (const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
     cudaStream_t stream),
    Send(comm, peer, from, count* Width(type), stream))
API(ncclRecv, (void* to, size_t, ncclDataType_t, int peer, ncclComm_t comm, cudaStream_t stream),
    ReceiveInto(to, comm, peer, stream))
API(ncclAllReduce,
    (const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
     cudaStream_t stream),
    Reduce(from, to, count, 0, type, op, comm, stream))
API(ncclReduceScatter,
    (const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
     cudaStream_t stream),
    Reduce(from, to, count, count, type, op, comm, stream))
API(ncclAllGather,
    (const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
     cudaStream_t stream),
    size_t bytes = count * Width(type);
    for (int peer = 0; peer < comm->size; ++peer) Send(comm, peer, from, bytes, stream);
    for (int peer = 0; peer < comm->size; ++peer)
        ReceiveInto((char*)to + peer * bytes, comm, peer, stream))
