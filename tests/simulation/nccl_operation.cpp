#include "simulation/nccl_operation.h"

#include <algorithm>
#include <cstring>

#include "simulation/report.h"

namespace brigade::simulation {
namespace {

using namespace std::chrono_literals;

bool is_split(Kind kind) { return kind == Kind::reduce_scatter || kind == Kind::all_to_all; }
bool is_gathered(Kind kind) {
  return kind == Kind::all_gather || kind == Kind::gather || kind == Kind::all_to_all;
}
bool sends(const Header& header, int rank) {
  return header.kind != Kind::receive && (header.kind != Kind::broadcast || header.root == rank);
}
bool receives(const Header& header, int rank) {
  const bool rooted = header.kind == Kind::reduce || header.kind == Kind::gather;
  return header.kind != Kind::send && (!rooted || header.root == rank);
}

std::string describe(const Header& header) {
  return words(name_of(header.kind), " of ", header.bytes, " bytes (type ", header.type,
               ", operator ", header.op, ", root ", header.root, ")");
}

class Operation {
 public:
  Operation(Machine& machine, std::shared_ptr<Member> member, std::vector<Call> calls)
      : machine_(machine),
        member_(std::move(member)),
        board_(*member_->board),
        calls_(std::move(calls)),
        collective_(calls_[0].header.kind < Kind::send),
        number_(collective_ ? ++member_->collectives : 0),
        done_(calls_.size()) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() { std::erase(unfinished(), this); }

  // Before it is queued, and not for one that a graph replays.
  void take_place(const CUstream_st& stream) {
    if (collective_ || machine_.settings.implicit_order) unfinished().push_back(this);
    before_ = stream.clock;
  }
  void note_tick(const CUstream_st& stream) {
    tick_ = {*stream.lane, stream.clock.of(*stream.lane)};
  }

  bool run() {
    const Trouble& trouble = machine_.trouble;
    if (!member_->aborted) {
      if (!running_ && !has_room()) return false;
      running_ = true;
      const bool troubled = trouble.nccl_rank == member_->rank;
      if (troubled && (trouble.stuck || trouble.async_error != ncclSuccess)) return false;
      if (!(collective_ ? exchange() : transfer())) return false;
    }
    std::erase(unfinished(), this);
    std::ranges::fill(done_, 0);  // a graph may replay it
    running_ = false;
    return true;
  }

 private:
  // Those of this GPU that need room on it, in the order of their calls.
  std::vector<Operation*>& unfinished() const {
    static auto* by_gpu = new std::map<int, std::vector<Operation*>>;
    return (*by_gpu)[member_->gpu];
  }

  Collectives rule() const {
    if (machine_.settings.implicit_order) return Collectives::in_call_order;
    return machine_.settings.whole_run ? machine_.settings.collectives
                                       : machine_.trouble.collectives;
  }

  bool has_room() const {
    const auto& all = unfinished();
    const auto place = std::ranges::find(all, this);
    if (place == all.end() || rule() == Collectives::side_by_side) return true;
    if (rule() == Collectives::in_call_order) {
      return std::all_of(all.begin(), place, [](auto* other) { return other->member_->aborted; });
    }
    return std::ranges::none_of(all, &Operation::running_);
  }

  bool exchange() {
    const Call& call = calls_[0];
    const Header& header = call.header;
    const std::size_t blocks = is_split(header.kind) ? board_.ranks : 1;
    const std::size_t most = Seat::tray_bytes / blocks / 64 * 64;
    Seat& mine = board_.seat(member_->rank);
    for (std::size_t& done = done_[0]; done < header.bytes; done += most) {
      const std::size_t bytes = std::min(most, header.bytes - done);
      if (!std::exchange(posted_, true)) {
        const std::size_t tray = mine.posted % 2;
        mine.headers[tray] = header;
        for (std::size_t block = 0; block < blocks && sends(header, member_->rank); ++block) {
          std::memcpy(&mine.trays[tray][block * most], call.send + block * header.bytes + done,
                      bytes);
        }
        ++mine.posted;
      }
      std::vector<const char*> chunks;
      for (int peer = 0; peer < board_.ranks; ++peer) {
        if (!has_posted(peer)) return false;
        const char* tray = board_.seat(peer).trays[(mine.posted - 1) % 2].data();
        chunks.push_back(tray + (blocks > 1 ? member_->rank * most : 0));
      }
      if (receives(header, member_->rank)) take(chunks, done, bytes);
      posted_ = false;
    }
    return true;
  }

  // Ranks whose calls differ wait for ever, as they may on GPUs.
  bool has_posted(int peer) {
    const std::uint64_t posted = board_.seat(member_->rank).posted;
    if (board_.seat(peer).posted < posted) {
      look_for_deadlock();
      return false;
    }
    const Header& theirs = board_.seat(peer).headers[(posted - 1) % 2];
    if (theirs == calls_[0].header) return true;
    report_hang("mismatch",
                words(name(), " is ", describe(calls_[0].header), " on its rank ", member_->rank,
                      ", but ", describe(theirs), " on its rank ", peer));
    return false;
  }

  void take(const std::vector<const char*>& chunks, std::size_t at, std::size_t bytes) const {
    const Call& call = calls_[0];
    if (call.header.kind == Kind::broadcast) {
      std::memcpy(call.receive + at, chunks[call.header.root], bytes);
    } else if (is_gathered(call.header.kind)) {
      for (std::size_t peer = 0; peer < chunks.size(); ++peer) {
        std::memcpy(call.receive + peer * call.header.bytes + at, chunks[peer], bytes);
      }
    } else {
      reduce(call, chunks, call.receive + at, bytes);
    }
    if (machine_.trouble.gpu_with_bad_arithmetic == member_->gpu &&
        machine_.trouble.bad_kernel == name_of(call.header.kind)) {
      call.receive[at] ^= 1;
    }
  }

  // Each message is its size and then its bytes. Those on one pipe keep their order.
  bool transfer() {
    std::set<std::pair<Kind, int>> held;
    for (std::size_t i = 0; i < calls_.size(); ++i) {
      const std::pair way(calls_[i].header.kind, calls_[i].header.root);
      if (!held.contains(way) && !move_message(calls_[i], done_[i])) held.insert(way);
    }
    return held.empty();
  }

  bool move_message(const Call& call, std::size_t& done) const {
    const Header& header = call.header;
    const bool out = header.kind == Kind::send;
    Pipe& pipe =
        out ? board_.pipe(member_->rank, header.root) : board_.pipe(header.root, member_->rank);
    std::atomic<std::size_t>& place = out ? pipe.written : pipe.read;
    const auto room = [&] {
      const std::size_t held = pipe.written - pipe.read;
      return out ? pipe.bytes.size() - held : held;
    };
    const auto move = [&](char* data, std::size_t bytes) {
      const std::size_t at = place % pipe.bytes.size();
      bytes = std::min(bytes, pipe.bytes.size() - at);
      out ? std::memcpy(&pipe.bytes[at], data, bytes) : std::memcpy(data, &pipe.bytes[at], bytes);
      place += bytes;
      return bytes;
    };
    std::size_t size = header.bytes;
    if (done == 0) {
      if (room() < sizeof size) return false;
      while (done < sizeof size)
        done += move(reinterpret_cast<char*>(&size) + done, sizeof size - done);
      if (size != header.bytes) {
        report_hang("mismatch", words("ncclRecv expects ", header.bytes, " bytes, but ncclSend on ",
                                      "the communicator's rank ", header.root, " has ", size));
      }
    }
    char* data = out ? const_cast<char*>(call.send) : call.receive;
    while (done < sizeof size + header.bytes && room() > 0) {
      const std::size_t moved = done - sizeof size;
      done += move(data + moved, std::min(room(), header.bytes - moved));
    }
    return done == sizeof size + header.bytes;
  }

  // The same on every rank.
  std::string name() const {
    return words("collective #", number_, " of communicator ", board_.id);
  }

  // A collective that waits for a peer tells each collective that is queued behind it, through that
  // one's board, all that it is known to wait for. Such a wait never stops being true. So when a
  // collective finds itself among what it waits for, that is a deadlock.
  void look_for_deadlock() {
    if (Clock::now() < next_look_) return;
    const bool first = next_look_ == Clock::time_point();
    next_look_ = Clock::now() + 100ms;
    if (first) return;
    std::string chain = words(name_of(calls_[0].header.kind), " (", name(), ")");
    const int start = static_cast<int>(machine_.random() % board_.ranks);
    for (int i = 0; i < board_.ranks; ++i) {
      const int peer = (start + i) % board_.ranks;
      std::string cause;
      with_seat(board_.seat(peer), [&](Seat& seat) {
        if (seat.held_up_number == number_) cause = seat.held_up_by.data();
      });
      if (cause.empty()) continue;
      const std::string own = chain;
      chain += words(" waits for its rank ", peer, ", where it is queued behind ");
      const auto again = cause.find(own);
      chain += cause.substr(0, again == cause.npos ? again : again + own.size());
      if (again == cause.npos) break;
      next_look_ = Clock::time_point::max();
      publish(chain);  // so that the peers end too
      return report_hang("deadlock", chain);
    }
    publish(chain + ", which");
  }

  void publish(const std::string& chain) const {
    std::set<const Member*> told{member_.get()};
    for (const Operation* other : unfinished()) {
      if (!other->collective_ || !told.insert(other->member_.get()).second) continue;
      if (other->running_ ||
          (rule() == Collectives::side_by_side && !other->before_.covers(tick_))) {
        continue;
      }
      with_seat(other->board_.seat(other->member_->rank), [&](Seat& seat) {
        seat.held_up_number = other->number_;
        seat.held_up_by[chain.copy(seat.held_up_by.data(), seat.held_up_by.size() - 1)] = 0;
      });
    }
  }

  // A rank may have been killed while it had the seat, so this does not wait.
  static void with_seat(Seat& seat, const std::function<void(Seat&)>& use) {
    if (seat.busy.exchange(true)) return;
    use(seat);
    seat.busy = false;
  }

  Machine& machine_;
  const std::shared_ptr<Member> member_;
  const Board& board_;
  const std::vector<Call> calls_;
  const bool collective_;
  const std::uint64_t number_;
  VectorClock before_;
  Tick tick_;
  std::vector<std::size_t> done_;  // the bytes of each call
  bool running_ = false;
  bool posted_ = false;
  Clock::time_point next_look_;
};

}  // namespace

const char* name_of(Kind kind) {
  constexpr std::array names{"ncclAllReduce", "ncclReduce", "ncclBroadcast",
                             "ncclAllGather", "ncclGather", "ncclReduceScatter",
                             "ncclAlltoAll",  "ncclSend",   "ncclRecv"};
  return names.at(static_cast<std::size_t>(kind));
}

void launch(Locked& machine, const std::shared_ptr<Member>& member, CUstream_st& stream,
            std::vector<Call> calls) {
  Launch kernel(machine, name_of(calls[0].header.kind));
  for (Call& call : calls) {
    const auto [kind, type, op, root, bytes] = call.header;
    const std::size_t all = bytes * member->board->ranks;
    if (sends(call.header, member->rank)) {
      call.send = kernel.reads(call.send, is_split(kind) ? all : bytes);
    }
    if (receives(call.header, member->rank)) {
      const bool own = kind == Kind::broadcast && root == member->rank &&
                       call.send == kernel.reads(call.receive, 0);
      call.receive =
          static_cast<char*>(kernel.touch(call.receive, is_gathered(kind) ? all : bytes, !own));
    }
  }
  const auto operation = std::make_shared<Operation>(*machine, member, std::move(calls));
  const bool captured = stream.graph != nullptr;
  if (!captured && member->last) machine->wait_for(stream, member->last);
  if (!captured) operation->take_place(stream);
  kernel.queue_on(stream, [operation] { return operation->run(); });
  if (captured) return;
  operation->note_tick(stream);
  member->last = machine->record(stream);
}

}  // namespace brigade::simulation
