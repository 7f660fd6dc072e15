#include "transport/mpi/network.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <sstream>
#include <utility>

#include "trace/state.h"

namespace brigade::mpi {
namespace {

// MPI counts in int, so no message is larger than this.
constexpr std::size_t most_bytes = 1 << 30;

// Over TCP, Open MPI sends a message of under 64 KiB at once. A longer one waits for the receiver's
// answer, which queues behind the data on a busy link and needs both threads to be awake. So a
// message to one peer goes in short pieces, unless it is long enough to be worth that wait.
constexpr std::size_t eager_bytes = 63 << 10;
constexpr std::size_t most_eager = 8;

bool finalized() {
  int result = 0;
  MPI_Finalized(&result);
  return result != 0;
}

void require_threads() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_SERIALIZED) {
    throw UsageError(
        "brigade drives MPI from a thread of its own, which this process did not allow. Start MPI "
        "with MPI_Init_thread and MPI_THREAD_MULTIPLE.");
  }
}

class Requests final : public Request {
 public:
  // Starts one call. `peer` is who it depends on, or -1 for everyone.
  template <class Start>
  void add(int peer, const Start& start) {
    const auto lock = enter_mpi();
    if (finalized()) throw UsageError("MPI was finalized while a reducer was still in use.");
    peers_.push_back(peer);
    const int code = start(&requests_.emplace_back(MPI_REQUEST_NULL));
    if (refusal_ == MPI_SUCCESS) refusal_ = code;
  }

  // A receive that nothing has matched must not write to its buffer some time later.
  ~Requests() override {
    const auto lock = enter_mpi();
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL || peers_[i] < 0 || finalized()) continue;
      MPI_Cancel(&requests_[i]);
      MPI_Request_free(&requests_[i]);
    }
  }

  bool done() override {
    const auto lock = enter_mpi();
    check(refusal_);
    for (; finished_ < requests_.size(); ++finished_) {
      if (!test(finished_)) return false;
    }
    return true;
  }

  std::vector<int> missing() override {
    const auto lock = enter_mpi();
    std::vector<int> ranks;
    for (std::size_t i = finished_; i < requests_.size(); ++i) {
      if (peers_[i] >= 0 && !test(i)) ranks.push_back(peers_[i]);
    }
    std::sort(ranks.begin(), ranks.end());
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    return ranks;
  }

 private:
  bool test(std::size_t index) {
    int flag = 0;
    check(MPI_Test(&requests_[index], &flag, MPI_STATUS_IGNORE));
    return flag != 0;
  }

  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
  std::size_t finished_ = 0;
  int refusal_ = MPI_SUCCESS;
};

// Where a rank of one conversation is reached.
struct Address {
  int rank = 0;          // in the communicator
  int conversation = 0;  // that rank's own number for it, which makes the tags that it receives
};

class MpiNetwork final : public Network {
 public:
  MpiNetwork(std::shared_ptr<const Context> context, int conversation, std::vector<Address> peers)
      : context_(std::move(context)), conversation_(conversation), peers_(std::move(peers)) {}

  const char* name() const override { return "mpi"; }
  std::size_t message_bytes() const override { return most_eager * eager_bytes; }

  std::unique_ptr<Request> send(Tag tag, std::span<const Transfer> transfers) override {
    return start(tag, transfers, [&](std::byte* data, int size, Address to, MPI_Request* handle) {
      return MPI_Isend(data, size, MPI_BYTE, to.rank, number(to.conversation, tag),
                       context_->comm(), handle);
    });
  }

  std::unique_ptr<Request> receive(Tag tag, std::span<const Transfer> transfers) override {
    return start(tag, transfers, [&](std::byte* data, int size, Address from, MPI_Request* handle) {
      return MPI_Irecv(data, size, MPI_BYTE, from.rank, number(conversation_, tag),
                       context_->comm(), handle);
    });
  }

  bool drive() override {
    const auto lock = enter_mpi();
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, number(conversation_, Tag::result), context_->comm(), &found,
               MPI_STATUS_IGNORE);
    return true;
  }

 private:
  static int number(int conversation, Tag tag) {
    return conversation * tag_count + static_cast<int>(tag);
  }

  // The receiver of a notice does not know its size, so that goes in one piece.
  template <class Call>
  std::unique_ptr<Request> start(Tag tag, std::span<const Transfer> transfers, const Call& call) {
    auto request = std::make_unique<Requests>();
    for (const Transfer& transfer : transfers) {
      const bool eager = tag != Tag::notice && transfer.bytes <= most_eager * eager_bytes;
      const std::size_t piece = eager ? eager_bytes : most_bytes;
      for (std::size_t offset = 0; offset < transfer.bytes; offset += piece) {
        request->add(transfer.peer, [&](MPI_Request* handle) {
          return call(const_cast<std::byte*>(transfer.data) + offset,
                      static_cast<int>(std::min(piece, transfer.bytes - offset)),
                      peers_[transfer.peer], handle);
        });
      }
    }
    return request;
  }

  const std::shared_ptr<const Context> context_;
  const int conversation_;
  const std::vector<Address> peers_;
};

// Each text is a rank's Address, the first rank of its part and its own place in that. The answer
// has the addresses of the part, in a few bytes if they are regular.
std::vector<std::string> addresses_by_part(std::span<const std::string> texts) {
  std::map<int, std::map<int, Address>> parts;
  std::vector<int> part_of;
  for (const std::string& text : texts) {
    Address address;
    int place = 0;
    std::istringstream(text) >> address.rank >> address.conversation >> part_of.emplace_back() >>
        place;
    parts[part_of.back()][place] = address;
  }
  std::map<int, std::string> lists;
  for (const auto& [first, addresses] : parts) {
    std::vector<int> numbers;
    for (const auto& [place, address] : addresses) numbers.push_back(address.rank);
    for (const auto& [place, address] : addresses) numbers.push_back(address.conversation);
    lists[first] = trace::encode_runs(numbers);
  }
  std::vector<std::string> answers;
  answers.reserve(texts.size());
  for (const int first : part_of) answers.push_back(lists[first]);
  return answers;
}

}  // namespace

std::unique_lock<std::mutex> enter_mpi() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw PeerError(cat("MPI failed: ", text.data()));
}

Context::Context(MPI_Comm parent, const Membership& members) {
  // If the wait fails, MPI may still write the handle, so it is not freed.
  auto* duplicate = new MPI_Comm(MPI_COMM_NULL);
  Requests request;
  request.add(-1, [&](MPI_Request* handle) { return MPI_Comm_idup(parent, duplicate, handle); });
  Fault fault;
  const auto timeout_message = [&](std::span<const int>) { return describe_absence(members, {}); };
  wait_for(request, WaitKind::transfer, timeout_message, members.wait_policy, fault);
  comm_ = *std::unique_ptr<MPI_Comm>(duplicate);

  const auto lock = enter_mpi();
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm_, &rank_);
  int* largest_tag = nullptr;
  int found = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found);
  most_conversations_ = *largest_tag / tag_count;
}

Context::~Context() {
  const auto lock = enter_mpi();
  if (!finalized()) MPI_Comm_free(&comm_);
}

std::unique_ptr<Rendezvous> Context::rendezvous(const Membership& members) {
  std::vector<Address> peers(members.size());
  for (int rank = 0; rank < members.size(); ++rank) peers[rank].rank = rank;
  return network_rendezvous(std::make_unique<MpiNetwork>(shared_from_this(), 0, std::move(peers)),
                            members);
}

// A number is never used again, since a message may still be on its way to a closed conversation.
std::unique_ptr<Network> Context::open_network(Group& group, std::span<const int> part) {
  require_threads();
  const int conversation = ++conversations_;
  if (conversation >= most_conversations_) {
    throw Error(cat("this MPI has tags for only ", most_conversations_,
                    " groups and reducers. Make fewer, or set BRIGADE_TRANSPORT=gloo."));
  }
  const auto place = std::ranges::find(part, group.members.rank) - part.begin();
  const auto numbers = trace::decode_runs(group.rendezvous->consult(
      cat(rank_, " ", conversation, " ", part.front(), " ", place), addresses_by_part));
  std::vector<Address> peers(part.size());
  for (std::size_t i = 0; i < peers.size(); ++i) {
    peers[i] = {numbers.at(i), numbers.at(peers.size() + i)};
  }
  return std::make_unique<MpiNetwork>(shared_from_this(), conversation, std::move(peers));
}

Group::Connect Context::connector() {
  return std::bind_front(&Context::open_network, shared_from_this());
}

}  // namespace brigade::mpi
