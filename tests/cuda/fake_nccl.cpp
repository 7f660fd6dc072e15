// NCCL between the threads of one process. A collective holds its stream until every rank's stream
// has reached the same one; ranks that differ wait for ever, as they may on GPUs.
#pragma GCC visibility push(default)  // the engine finds these with dlsym
#include <nccl.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "cuda/fake_machine.h"
#include "kernels/cpu/kernels.h"
#include "kernels/number.h"

namespace {

using brigade::DType;
using brigade::fake::Locked;
using Bytes = std::vector<char>;

enum class Kind : std::uint8_t { all_reduce, all_to_all, all_gather, broadcast };

struct Call {
  Kind kind;
  std::size_t bytes;  // of one block
  ncclDataType_t type;
  int root = 0;
  ncclRedOp_t op = ncclSum;

  bool operator==(const Call&) const = default;
};

// What the ranks that have arrived at one collective have sent.
using Meeting = std::map<int, std::pair<Call, Bytes>>;

struct Clique {
  int joined = 0;
  int left = 0;
  std::map<int, int> connected;  // how many ranks have come to connect each algorithm
  std::vector<std::deque<std::shared_ptr<Meeting>>> ahead;  // that each rank has yet to call
};

// NCCL chooses by size. The tests' sizes are tiny, and so are these ranges.
int algorithm_for(const Call& call) {
  const int range = call.bytes <= 2048 ? 0 : call.bytes <= 6000 ? 1 : 2;
  return call.kind == Kind::all_reduce ? range : 0;
}

DType type_of(ncclDataType_t type) {
  if (type == ncclFloat32) return DType::fp32;
  if (type == ncclFloat64) return DType::fp64;
  return type == ncclFloat16 ? DType::fp16 : DType::bf16;
}

// Calls `function` with a zero of that type.
template <class Function>
void with_element(ncclDataType_t type, const Function& function) {
  if (type == ncclInt32) return function(std::int32_t{});
  if (type == ncclInt64) return function(std::int64_t{});
  if (type == ncclUint32) return function(std::uint32_t{});
  if (type == ncclUint64) return function(std::uint64_t{});
  brigade::with_type(type_of(type), function);
}

// It rounds at every hop, like a ring.
void combine(const Call& call, const char* from, char* to) {
  with_element(call.type, [&]<class T>(T) {
    const std::size_t count = call.bytes / sizeof(T);
    if (call.op == ncclSum && !std::is_integral_v<T>) {
      const void* inputs[] = {to, from};
      void* outputs[] = {to};
      return brigade::cpu::sum({inputs, outputs, type_of(call.type), type_of(call.type), count});
    }
    for (std::size_t i = 0; i < count; ++i) {
      T& a = reinterpret_cast<T*>(to)[i];
      const T b = reinterpret_cast<const T*>(from)[i];
      if constexpr (std::is_integral_v<T>) {
        if (call.op != ncclSum) a = call.op == ncclMin ? std::min(a, b) : std::max(a, b);
        if (call.op == ncclSum) __builtin_add_overflow(a, b, &a);
      } else if ((brigade::widen(b) < brigade::widen(a)) == (call.op == ncclMin)) {
        a = b;
      }
    }
  });
}

void receive(const Meeting& meeting, const Call& call, int rank, char* to) {
  for (const auto& [peer, sent] : meeting) {
    const char* from = sent.second.data();
    if (call.kind == Kind::all_reduce && peer > 0) {
      combine(call, from, to);
    } else if (call.kind == Kind::all_to_all) {
      std::copy_n(from + rank * call.bytes, call.bytes, to + peer * call.bytes);
    } else if (call.kind == Kind::all_gather) {
      std::copy_n(from, call.bytes, to + peer * call.bytes);
    } else if (peer == call.root) {
      std::copy_n(from, call.bytes, to);
    }
  }
}

// Leaves this rank's part in a file, and takes those that the other processes have left.
void meet_in_files(const std::string& prefix, int rank, int size, Meeting& meeting) {
  const auto path = [&](int of) { return prefix + std::to_string(of); };
  if (!std::ifstream(path(rank))) {
    const auto& [call, bytes] = meeting.at(rank);
    std::ofstream(path(rank) + "~")
        .write(reinterpret_cast<const char*>(&call), sizeof call)
        .write(bytes.data(), std::ssize(bytes));
    std::rename((path(rank) + "~").c_str(), path(rank).c_str());
  }
  for (int peer = 0; peer < size; ++peer) {
    std::ifstream file(path(peer));
    if (!file || meeting.contains(peer)) continue;
    file.read(reinterpret_cast<char*>(&meeting[peer].first), sizeof(Call));
    meeting[peer].second.assign(std::istreambuf_iterator<char>(file), {});
  }
}

}  // namespace

struct ncclComm {
  std::shared_ptr<Clique> clique;
  int rank;
  bool blocking;
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
  std::function<void()> in_progress{};  // what the last call has yet to queue
  int calls = 0;
  std::set<int> algorithms{};  // that it has connected
  int inside = 0;              // threads
};

namespace {

// Whether the GPU lets this collective run. If so, it holds the GPU until it is taken out.
bool has_room(brigade::fake::Machine& machine, int gpu, const void* collective) {
  if (machine.trouble.implicit_order && machine.collectives[gpu].front() != collective)
    return false;
  return !machine.trouble.one_collective ||
         machine.running.try_emplace(gpu, collective).first->second == collective;
}

void take_out(brigade::fake::Machine& machine, int gpu, const void* collective) {
  std::erase(machine.collectives[gpu], collective);
  std::erase_if(machine.running, [&](const auto& entry) {
    return entry.first == gpu && entry.second == collective;
  });
}

// Ranks that are processes do not wait for each other here.
bool connect(Locked& machine, ncclComm_t comm, int algorithm) {
  if (!comm->algorithms.insert(algorithm).second) return true;
  ++machine->counts().connections;
  const int& come = ++comm->clique->connected[algorithm];
  if (!comm->blocking || !machine->folder.empty()) return true;
  ++comm->inside;
  const bool all = machine.wait_for_peers([&] { return come == std::ssize(comm->clique->ahead); });
  --comm->inside;
  return all;
}

ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, Call call, const void* from,
                        void* to) {
  Locked machine;
  brigade::fake::Counts& counts = machine->counts();
  ++counts.collectives;
  ++counts.launches;
  if (!comm->blocking) ++counts.threads;
  const brigade::fake::Trouble& trouble = machine->trouble;
  if (comm->in_progress) return ncclInvalidUsage;
  if (machine->fails("nccl's collectives")) return ncclSystemError;
  if (trouble.nccl_rank == comm->rank && trouble.call_result != ncclSuccess) {
    return trouble.call_result;
  }
  ++comm->inside;
  const bool launched = machine.wait_for_peers([&] { return !trouble.calls_block; });
  --comm->inside;
  if (!launched || !connect(machine, comm, algorithm_for(call))) return ncclRemoteError;
  auto& ahead = comm->clique->ahead;
  if (ahead[comm->rank].empty()) {
    const auto fresh = std::make_shared<Meeting>();
    for (auto& meetings : ahead) meetings.push_back(fresh);
  }
  const auto meeting = ahead[comm->rank].front();
  ahead[comm->rank].pop_front();

  const std::size_t size = ahead.size();
  const std::string prefix = machine->folder.empty()
                                 ? ""
                                 : machine->folder + "/nccl-" + std::to_string(comm->calls++) + "-";
  const Work exchange = [=, &trouble, rank = comm->rank] {
    if (trouble.nccl_rank == rank && (trouble.stuck || trouble.async_error != ncclSuccess)) {
      return false;
    }
    const auto* first = static_cast<const char*>(from);
    const std::size_t bytes = call.bytes * (call.kind == Kind::all_to_all ? size : 1);
    if (!meeting->contains(rank)) (*meeting)[rank] = {call, Bytes(first, first + bytes)};
    if (!prefix.empty()) meet_in_files(prefix, rank, static_cast<int>(size), *meeting);
    const auto same = [&](const auto& arrival) { return arrival.second.first == call; };
    if (meeting->size() < size || !std::ranges::all_of(*meeting, same)) return false;
    receive(*meeting, call, rank, static_cast<char*>(to));
    return true;
  };
  const int gpu = machine->gpu();
  machine->collectives[gpu].push_back(meeting.get());
  const Work work = [=, &state = *machine.operator->(), aborted = comm->aborted] {
    if (!*aborted && !(has_room(state, gpu, meeting.get()) && exchange())) return false;
    take_out(state, gpu, meeting.get());
    return true;
  };
  comm->in_progress = [&queue = machine->stream(stream).queue, work] { queue.push_back(work); };
  if (!comm->blocking && machine->random() % 2 == 0) return ncclInProgress;
  std::exchange(comm->in_progress, {})();
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = Locked()->trouble.nccl_version;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "unhandled system error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "the fake's last words"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Locked machine;
  if (machine->fails(__func__)) return ncclSystemError;
  static int next = 0;
  *id = {};
  std::memcpy(id->internal + 100, &++next, sizeof next);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Locked machine;
  if (machine->fails(__func__)) return ncclSystemError;
  machine->last_config = *config;
  machine->last_net_name = config->netName != nullptr ? config->netName : "";
  machine->last_config.netName = machine->last_net_name.c_str();
  static std::map<std::string, std::shared_ptr<Clique>> forming;
  const auto found =
      forming.try_emplace({id.internal, sizeof id}, std::make_shared<Clique>()).first;
  *comm = new ncclComm{found->second, rank, config->blocking != 0 && !machine->trouble.nonblocking};
  found->second->ahead.resize(size);
  if (!machine->folder.empty()) found->second->joined = size - 1;
  if (++found->second->joined == size) forming.erase(found);
  ++machine->live_objects;
  if (!(*comm)->blocking) return ncclInProgress;
  const Clique& clique = *(*comm)->clique;
  return machine.wait_for_peers([&] { return clique.joined == size; }) ? ncclSuccess
                                                                       : ncclRemoteError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Locked machine;
  if (machine->fails(__func__)) return ncclSystemError;
  if (comm->in_progress && machine->random() % 2 == 0) std::exchange(comm->in_progress, {})();
  const bool busy = comm->in_progress || comm->clique->joined < std::ssize(comm->clique->ahead);
  *state = busy ? ncclInProgress : ncclSuccess;
  if (!busy && machine->trouble.nccl_rank == comm->rank) *state = machine->trouble.async_error;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Locked machine;
  if (comm->inside > 0) std::abort();  // it would be freed under that thread
  Clique& clique = *comm->clique;
  ++clique.left;
  machine.wait_for_peers(
      [&] { return !machine->trouble.leaving_waits || clique.left == std::ssize(clique.ahead); });
  delete comm;
  --machine->live_objects;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const Locked machine;
    *comm->aborted = true;
    ++machine->counts().aborts;
  }
  return ncclCommDestroy(comm);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum && op != ncclMin && op != ncclMax) return ncclInvalidArgument;
  std::size_t bytes = 0;
  with_element(type, [&](auto zero) { bytes = count * sizeof zero; });
  return collective(comm, stream, {Kind::all_reduce, bytes, type, 0, op}, from, to);
}
ncclResult_t ncclAlltoAll(const void* from, void* to, std::size_t bytes, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return collective(comm, stream, {Kind::all_to_all, bytes, type}, from, to);
}
ncclResult_t ncclAllGather(const void* from, void* to, std::size_t bytes, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return collective(comm, stream, {Kind::all_gather, bytes, type}, from, to);
}
ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t bytes, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return collective(comm, stream, {Kind::broadcast, bytes, type, root}, from, to);
}
