#include "transport/mpi/network.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <numeric>

namespace brigade::mpi {
namespace {

// MPI counts in int, so no message is larger than this.
constexpr std::size_t most_bytes = 1 << 30;

// Over TCP, Open MPI sends a message of under 64 KiB at once. A longer one waits for the receiver's
// answer, which queues behind the data on a busy link and needs both threads to be awake. So a
// message to one peer goes in short pieces, unless it is long enough to be worth that wait.
constexpr std::size_t eager_bytes = 63 << 10;
constexpr std::size_t most_eager = 8;

// Every channel has a thread. None of our calls waits, so one lock makes MPI_THREAD_SERIALIZED do.
std::unique_lock<std::mutex> enter_mpi() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

bool finalized() {
  int result = 0;
  MPI_Finalized(&result);
  return result != 0;
}

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw PeerError(cat("MPI failed: ", text.data()));
}

class Requests final : public Request {
 public:
  // Starts one call for each piece of `bytes`. `peer` is who it depends on, or -1 for everyone.
  template <class Start>
  void add(int peer, std::size_t bytes, const Start& start) {
    const auto lock = enter_mpi();
    if (finalized()) throw UsageError("MPI was finalized while a reducer was still in use.");
    const std::size_t piece =
        peer >= 0 && bytes <= most_eager * eager_bytes ? eager_bytes : most_bytes;
    for (std::size_t offset = 0; offset < bytes; offset += piece) {
      peers_.push_back(peer);
      const auto size = static_cast<int>(std::min(piece, bytes - offset));
      check(start(offset, size, &requests_.emplace_back()));
    }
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
};

class MpiNetwork final : public Network {
 public:
  MpiNetwork(MPI_Comm parent, const Membership& members)
      : rank_(members.rank), size_(members.size()) {
    // If the wait fails, MPI may still write the handle, so it is not freed.
    auto* duplicate = new MPI_Comm(MPI_COMM_NULL);
    Requests request;
    request.add(-1, 1, [&](std::size_t, int, MPI_Request* handle) {
      return MPI_Comm_idup(parent, duplicate, handle);
    });
    Fault fault;
    const auto timeout_message = [&](std::span<const int>) {
      return describe_absence(members, {});
    };
    wait_for(request, WaitKind::transfer, timeout_message, members.wait_policy, fault);
    comm_ = *std::unique_ptr<MPI_Comm>(duplicate);

    const auto lock = enter_mpi();
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }

  ~MpiNetwork() override {
    const auto lock = enter_mpi();
    if (!finalized()) MPI_Comm_free(&comm_);
  }

  MPI_Comm comm() const { return comm_; }
  const char* name() const override { return "mpi"; }

  bool can_sum(DType type) const override { return size_of(type) > 2; }

  std::unique_ptr<Request> sum(void* data, std::size_t count, DType type) override {
    auto request = std::make_unique<Requests>();
    request->add(-1, count * size_of(type), [&](std::size_t offset, int size, MPI_Request* handle) {
      return MPI_Iallreduce(MPI_IN_PLACE, at(data, offset), size / static_cast<int>(size_of(type)),
                            type == DType::fp64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, comm_, handle);
    });
    return request;
  }

  std::unique_ptr<Request> all_to_all(const void* send, void* receive, std::size_t bytes) override {
    const auto* blocks = static_cast<const std::byte*>(send);
    auto request = exchange(blocks, bytes, receive, bytes);
    std::memcpy(at(receive, rank_ * bytes), blocks + rank_ * bytes, bytes);
    return request;
  }

  std::unique_ptr<Request> all_gather(void* blocks, std::size_t bytes) override {
    return exchange(at(blocks, rank_ * bytes), 0, blocks, bytes);
  }

  std::unique_ptr<Request> broadcast(void* data, std::size_t bytes, int root) override {
    auto request = std::make_unique<Requests>();
    request->add(-1, bytes, [&](std::size_t offset, int size, MPI_Request* handle) {
      return MPI_Ibcast(at(data, offset), size, MPI_BYTE, root, comm_, handle);
    });
    return request;
  }

 private:
  static std::byte* at(void* data, std::size_t offset) {
    return static_cast<std::byte*>(data) + offset;
  }

  // A message to and from each peer. Unlike MPI's collectives, that shows who is missing.
  std::unique_ptr<Request> exchange(const std::byte* send, std::size_t send_stride, void* receive,
                                    std::size_t bytes) {
    auto request = std::make_unique<Requests>();
    for (int distance = 1; distance < size_; ++distance) {
      const int from = (rank_ + size_ - distance) % size_;
      const int to = (rank_ + distance) % size_;
      request->add(from, bytes, [&](std::size_t offset, int size, MPI_Request* handle) {
        return MPI_Irecv(at(receive, from * bytes + offset), size, MPI_BYTE, from, 0, comm_,
                         handle);
      });
      request->add(to, bytes, [&](std::size_t offset, int size, MPI_Request* handle) {
        return MPI_Isend(send + to * send_stride + offset, size, MPI_BYTE, to, 0, comm_, handle);
      });
    }
    return request;
  }

  int rank_;
  int size_;
  MPI_Comm comm_ = MPI_COMM_NULL;
};

}  // namespace

std::unique_ptr<Network> open_network(MPI_Comm comm, const Membership& members) {
  return std::make_unique<MpiNetwork>(comm, members);
}

std::unique_ptr<Network> open_part(MPI_Comm parent, std::span<const int> places,
                                   const Membership& members) {
  // Threads may be doing this for other members at the same time, and need other tags.
  const auto tag = std::accumulate(places.begin(), places.end(), 0U,
                                   [](unsigned hash, int place) { return hash * 31 + place + 1; });
  MPI_Group everyone{};
  MPI_Group part{};
  MPI_Comm comm = MPI_COMM_NULL;
  // This call waits, so it keeps other threads out of MPI only if MPI demands that.
  auto lock = enter_mpi();
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level == MPI_THREAD_MULTIPLE) lock.unlock();
  MPI_Comm_group(parent, &everyone);
  MPI_Group_incl(everyone, members.size(), places.data(), &part);
  const int code = MPI_Comm_create_group(parent, part, static_cast<int>(tag % 32767), &comm);
  MPI_Group_free(&part);
  MPI_Group_free(&everyone);
  lock = {};
  if (code != MPI_SUCCESS) {
    throw Error(cat("MPI made no communicator for group \"", members.name, "\": error ", code));
  }
  auto network = open_network(comm, members);
  lock = enter_mpi();
  MPI_Comm_free(&comm);
  return network;
}

MPI_Comm communicator_of(const Network& network) {
  return dynamic_cast<const MpiNetwork&>(network).comm();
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

}  // namespace brigade::mpi
