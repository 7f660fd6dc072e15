// NCCL's functions. They block where the real ones do: a communicator waits for all ranks as it
// starts, and as it connects an algorithm, which it does at the first call of a size.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "simulation/nccl_operation.h"
#include "simulation/report.h"

using namespace brigade::simulation;

// It is never deleted, so that a call on one that has been freed can be reported.
struct ncclComm {
  std::shared_ptr<Member> member;  // null once it has been freed
  bool blocking = true;
  std::function<void(Locked&)> in_progress{};  // what the last call has yet to queue
  std::set<int> algorithms{};                  // that it has connected
  int inside = 0;                              // threads
  std::map<int, std::string> factors{};        // of the operators that it has made
};

namespace {

struct Request {
  ncclComm_t comm;
  cudaStream_t stream;
  Call call;
};
thread_local int group_depth = 0;
thread_local std::vector<Request> grouped;

bool has_started(const Board& board) { return board.counters().joined == board.ranks; }

bool is_freed(ncclComm_t comm, const char* function) {
  if (comm == nullptr || !comm->member)
    report("misuse", words(function, " of a freed communicator"));
  return comm == nullptr || !comm->member;
}

// Blocks the caller, who is inside the communicator meanwhile.
bool block(Locked& machine, ncclComm_t comm, const std::function<bool()>& goal) {
  ++comm->inside;
  const bool reached = machine.wait_for_peers([&] { return !comm->member || goal(); });
  --comm->inside;
  return reached && comm->member;
}

ncclResult_t start(Locked& machine, ncclComm_t* made, const std::string& id, int ranks, int rank,
                   int gpu, const ncclConfig_t* config) {
  static auto* all = new std::deque<ncclComm>;
  std::shared_ptr<Board> board;
  try {
    board = std::make_shared<Board>(id, ranks);
  } catch (const std::system_error& error) {
    report("no shared memory", error.what());
    return ncclSystemError;
  }
  const auto host = variable("NCCL_HOSTID");
  board->seat(rank).card = (host ? std::hash<std::string>()(*host) : host_hash()) * 64 +
                           machine->settings.visible.at(gpu);
  if (++board->counters().joined == ranks) board->remove_name();
  const bool blocking = (config == nullptr || config->blocking != 0) &&
                        !machine->trouble.nonblocking && variable("NCCL_COMM_BLOCKING") != "0";
  ncclComm_t comm = *made =
      &all->emplace_back(ncclComm{std::make_shared<Member>(Member{board, rank, gpu}), blocking});
  ++machine->live_objects;
  ++machine->gpus[gpu].counts.communicators;
  if (!blocking) return ncclInProgress;
  if (!block(machine, comm, [&] { return has_started(*board); })) return ncclRemoteError;
  std::set<std::size_t> cards;
  for (int peer = 0; peer < ranks; ++peer) cards.insert(board->seat(peer).card);
  return std::ssize(cards) == ranks ? ncclSuccess : ncclInvalidUsage;
}

// NCCL chooses by size. The tests' sizes are tiny, and so are these ranges.
int algorithm_for(const Header& header) {
  const int range = header.bytes <= 2048 ? 0 : header.bytes <= 6000 ? 1 : 2;
  return header.kind == Kind::all_reduce ? range : 0;
}

bool connect(Locked& machine, ncclComm_t comm, const Header& header) {
  const int algorithm = algorithm_for(header);
  if (header.kind >= Kind::send || !comm->algorithms.insert(algorithm).second) return true;
  const auto board = comm->member->board;
  ++machine->gpus[comm->member->gpu].counts.connections;
  auto& come = board->counters().connected.at(algorithm);
  ++come;
  return !comm->blocking || block(machine, comm, [&] { return come == board->ranks; });
}

ncclResult_t issue(ncclComm_t comm, cudaStream_t handle, std::vector<Call> calls) {
  Locked machine;
  if (machine.refusal() != cudaSuccess) return ncclUnhandledCudaError;
  if (is_freed(comm, name_of(calls[0].header.kind))) return ncclInvalidArgument;
  const auto member = comm->member;
  const Trouble& trouble = machine->trouble;
  Counts& counts = machine->gpus[member->gpu].counts;
  if (this_thread().gpu == member->gpu) machine->counts();  // which counts the thread
  ++counts.collectives;
  ++counts.launches;
  if (!comm->blocking) ++counts.threads;
  if (machine->fails("nccl's collectives")) return ncclSystemError;
  if (trouble.nccl_rank == member->rank && trouble.call_result != ncclSuccess) {
    return trouble.call_result;
  }
  if (!block(machine, comm, [&] { return !trouble.calls_block; }) ||
      !connect(machine, comm, calls[0].header)) {
    return ncclRemoteError;
  }
  const int current = std::exchange(this_thread().gpu, member->gpu);
  CUstream_st& stream = machine->stream(handle);
  this_thread().gpu = current;
  if (stream.gpu != member->gpu) return ncclInvalidUsage;
  comm->in_progress = [=, &stream, earlier = comm->in_progress](Locked& locked) {
    if (earlier) earlier(locked);  // of the same group
    launch(locked, member, stream, calls);
  };
  if (!comm->blocking && machine->random() % 2 == 0) return ncclInProgress;
  std::exchange(comm->in_progress, {})(machine);
  return machine->sticky == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t request(Kind kind, const void* send, void* receive, std::size_t count,
                     ncclDataType_t type, int op, int root, ncclComm_t comm, cudaStream_t stream) {
  Call call{{kind, type, op, root, count * size_of_type(type)},
            static_cast<const char*>(send),
            static_cast<char*>(receive)};
  {
    const Locked machine;
    if (is_freed(comm, name_of(kind))) return ncclInvalidArgument;
    if (comm->in_progress) return ncclInvalidUsage;
    if (root < 0 || root >= comm->member->board->ranks) return ncclInvalidArgument;
    if (op >= ncclNumOps && !comm->factors.contains(op)) return ncclInvalidArgument;
    if (op >= ncclNumOps) call.factor = comm->factors[std::exchange(call.header.op, ncclSum)];
  }
  if (count == 0) return ncclSuccess;
  ncclGroupStart();
  grouped.push_back({comm, stream, std::move(call)});
  return ncclGroupEnd();
}

ncclResult_t leave(ncclComm_t comm, bool abort) {
  Locked machine;
  if (comm == nullptr || machine.refusal() != cudaSuccess) return ncclSuccess;
  if (is_freed(comm, abort ? "ncclCommAbort" : "ncclCommDestroy")) return ncclInvalidArgument;
  if (comm->inside > 0) report("misuse", "a communicator is freed while a thread is inside it");
  const auto member = std::exchange(comm->member, nullptr);
  comm->in_progress = {};
  member->aborted = abort;
  if (abort) ++machine->gpus[member->gpu].counts.aborts;
  auto& left = member->board->counters().left;
  ++left;
  if (!abort && member->last) machine.wait_for_peers([&] { return member->last->passed; }, true);
  machine.wait_for_peers(
      [&] { return !machine->trouble.leaving_waits || left == member->board->ranks; });
  --machine->live_objects;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  // torch asks before it forks, so a whole run must not start the machine here.
  *version = variable("SIMULATED_GPUS") ? NCCL_VERSION_CODE : Locked()->trouble.nccl_version;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclSuccess) return "no error";
  if (result == ncclInvalidUsage) return "invalid usage, such as two ranks on one GPU";
  return result == ncclRemoteError ? "remote process exited" : "unhandled system error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "the simulation's last words"; }

// Communicators.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (Locked()->fails(__func__)) return ncclSystemError;
  *id = {};
  // Not at the start, so that a copy which stops at a zero loses it.
  std::random_device random;
  std::snprintf(id->internal + 100, 20, "%08x%04x", random(), random() % 0x10000);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Locked machine;
  if (machine.refusal() != cudaSuccess) return ncclUnhandledCudaError;
  if (machine->fails(__func__)) return ncclSystemError;
  if (id.internal[100] == 0) return ncclInvalidArgument;
  if (config != nullptr) {
    machine->last_config = *config;
    machine->last_net_name = config->netName != nullptr ? config->netName : "";
    machine->last_config.netName = machine->last_net_name.c_str();
  }
  return start(machine, comm, id.internal + 100, ranks, rank, machine->gpu(), config);
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  Locked machine;
  if (is_freed(comm, __func__)) return ncclInvalidArgument;
  const Member member = *comm->member;
  Seat& mine = member.board->seat(member.rank);
  const int turn = mine.splits;
  mine.colours_and_keys[turn % 2] = {colour, key};
  ++mine.splits;
  int ranks = 0;
  int rank = 0;
  for (int peer = 0; peer < member.board->ranks; ++peer) {
    const Seat& seat = member.board->seat(peer);
    if (!block(machine, comm, [&] { return seat.splits > turn; })) return ncclRemoteError;
    const auto [their_colour, their_key] = seat.colours_and_keys[turn % 2];
    if (their_colour != colour) continue;
    ++ranks;
    if (std::pair(their_key, peer) < std::pair(key, member.rank)) ++rank;
  }
  *made = nullptr;
  if (colour == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  return start(machine, made, words(member.board->id, ".", turn, ".", colour), ranks, rank,
               member.gpu, config);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  Locked machine;
  *state = ncclSuccess;
  if (machine.refusal() != cudaSuccess) return ncclSuccess;
  if (is_freed(comm, __func__)) return ncclInvalidArgument;
  if (machine->fails(__func__)) return ncclSystemError;
  const auto member = comm->member;
  if (comm->in_progress && machine->random() % 2 == 0)
    std::exchange(comm->in_progress, {})(machine);
  if (comm->in_progress || !has_started(*member->board)) {
    *state = ncclInProgress;
  } else if (machine->trouble.nccl_rank == member->rank) {
    *state = machine->trouble.async_error;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks) {
  *ranks = comm->member->board->ranks;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->member->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(const ncclComm_t, void* data, std::size_t, void** handle) {
  *handle = data;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void* /*handle*/) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return leave(comm, false); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return leave(comm, true); }

// Operations.

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  if (residence != ncclScalarHostImmediate) return ncclInvalidArgument;
  const Locked machine;
  *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->factors.size());
  comm->factors[*op].assign(static_cast<char*>(factor), size_of_type(type));
  return ncclSuccess;
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t /*op*/, ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  const auto note = [&](ncclResult_t next) {
    if (result == ncclSuccess || (result == ncclInProgress && next != ncclSuccess)) result = next;
  };
  std::map<std::pair<ncclComm_t, cudaStream_t>, std::vector<Call>> messages;
  for (const auto& [comm, stream, call] : std::exchange(grouped, {})) {
    if (call.header.kind >= Kind::send) {
      messages[{comm, stream}].push_back(call);
    } else {
      note(issue(comm, stream, {call}));
    }
  }
  for (const auto& [place, calls] : messages) note(issue(place.first, place.second, calls));
  return result;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::all_reduce, from, to, count, type, op, 0, comm, stream);
}
ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::reduce, from, to, count, type, op, root, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::reduce_scatter, from, to, count, type, op, 0, comm, stream);
}
ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::broadcast, from, to, count, type, 0, root, comm, stream);
}
ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::all_gather, from, to, count, type, 0, 0, comm, stream);
}
ncclResult_t ncclGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::gather, from, to, count, type, 0, root, comm, stream);
}
ncclResult_t ncclAlltoAll(const void* from, void* to, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::all_to_all, from, to, count, type, 0, 0, comm, stream);
}
ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return request(Kind::send, from, nullptr, count, type, 0, peer, comm, stream);
}
ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return request(Kind::receive, nullptr, to, count, type, 0, peer, comm, stream);
}
