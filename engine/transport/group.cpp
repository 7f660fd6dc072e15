#include "transport/group.h"

#include <brigade/error.h>

#include <numeric>
#include <utility>

#include "core/caller.h"
#include "core/process.h"

namespace brigade {
namespace {

// A rank that never makes its reducer is as common a hang as any, so meetings are tasks too.
class TracedRendezvous final : public Rendezvous {
 public:
  TracedRendezvous(std::shared_ptr<Rendezvous> inner, const Membership& members)
      : inner_(std::move(inner)), op_log_(members, "set-up") {}

  std::string consult(const std::string& mine, const Decide& decide) override {
    const Blocked blocked;
    std::string answer;
    op_log_.record({"set-up meeting"}, [&] { answer = inner_->consult(mine, decide); });
    return answer;
  }

 private:
  std::shared_ptr<Rendezvous> inner_;
  trace::OpLog op_log_;
};

Membership members_of(const Group& group, std::string name, int rank,
                      std::vector<int> global_ranks) {
  Membership members{std::move(name), rank, std::move(global_ranks)};
  if (rank < 0 || rank >= members.size()) {
    throw UsageError(cat("rank ", rank, " is not in a group of ", members.size(), " ranks."));
  }
  const auto& generation = group.generation;
  members.wait_policy = {WaitLimit({generation, &generation->timeout}),
                         [generation] { generation->check(); }};
  members.log = Log(group.environment, members.global_ranks[rank]);
  trace::assist(members);
  return members;
}

}  // namespace

Group::Group(std::string name, int rank, std::vector<int> global_ranks, Timeout timeout)
    : environment(Environment::read()),
      generation(std::make_shared<Generation>(0, timeout.value_or(environment.timeout), false)),
      members(members_of(*this, std::move(name), rank, std::move(global_ranks))) {
  if (const auto given = generation->timeout.load().count(); given <= 0) {
    throw UsageError(cat("the timeout must be positive, but it is ", given, " ms."));
  }
}

std::exception_ptr Group::abort_error() const {
  return std::make_exception_ptr(Error(cat("group \"", members.name, "\" was aborted.")));
}

void Group::regroup(int rank, std::vector<int> global_ranks) {
  abort();
  generation = std::make_shared<Generation>(generation->number + 1, generation->timeout,
                                            generation->restores_weights);
  const int old_rank = members.global_ranks[members.rank];
  members = members_of(*this, members.name, rank, std::move(global_ranks));
  callers::renumber(old_rank, members.global_ranks[rank]);
  rendezvous = nullptr;
}

Membership Group::past_abort(Membership some) const {
  some.wait_policy.interrupt = interrupt;
  return some;
}

void Group::watch(const trace::Surroundings& surroundings) {
  if (members.watch) return;
  members.watch = owned_by_this_process(
      std::make_unique<trace::Watch>(members, environment, *rendezvous, surroundings));
  rendezvous = std::make_unique<TracedRendezvous>(std::move(rendezvous), members);
}

void Group::watch_within(const Group& parent) {
  members.watch =
      owned_by_this_process(std::make_unique<trace::Watch>(members, *parent.members.watch));
  rendezvous = std::make_unique<TracedRendezvous>(std::move(rendezvous), members);
}

std::unique_ptr<Network> Group::open_network(std::span<const int> part) {
  const TransportChoice choice = environment.transport;
  if (choice != TransportChoice::gloo && connect_mpi) return connect_mpi(*this, part);
  if (choice != TransportChoice::mpi && connect_gloo) return connect_gloo(*this, part);
  if (choice == TransportChoice::mpi) {
    throw UsageError(
        "BRIGADE_TRANSPORT=mpi needs a job that mpirun started, and a brigade built with MPI.");
  }
  if (choice == TransportChoice::gloo) {
    throw UsageError("BRIGADE_TRANSPORT=gloo works only inside PyTorch.");
  }
  throw UsageError(cat("the ranks of group \"", members.name,
                       "\" do not share memory, and a store alone gives them no network. Make the "
                       "communicator with brigade::mpi_communicator."));
}

std::vector<int> first_ranks(int size) {
  std::vector<int> ranks(std::max(size, 0));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace brigade
