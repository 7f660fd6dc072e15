#include "transport/hierarchical/hosts.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "transport/hierarchical/arrays.h"

namespace brigade::hierarchical {
namespace {

// Longer than a rail waits, so that the rank that knows the cause of a delay reports it first.
constexpr std::chrono::seconds relay_grace{3};

Limits limits_for(const Group& group, const Network& network, int hosts) {
  const std::size_t chunk = group.chunk_bytes;
  return {.message = std::min(8 * chunk, network.message_bytes()),
          .step = group.scratch_bytes,
          .notice = 8 * chunk / std::max(hosts - 1, 1) / 64 * 64,
          .trip = chunk / 2};
}

void keep_for_good(std::initializer_list<std::shared_ptr<const void>> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(mutex);
  kept->insert(kept->end(), memory);
}

}  // namespace

Hosts::Hosts(Group& group, std::unique_ptr<shm::Node> node) : node_(std::move(node)) {
  const Membership& members = group.members;
  const auto rail = node_ ? node_->rail : first_ranks(members.size());
  const int hosts = node_ ? node_->hosts : members.size();
  auto network = group.open_network(rail.empty() ? std::vector{members.rank} : rail);
  name_ = network->name();
  limits_ = limits_for(group, *network, hosts);
  if (!rail.empty()) {
    rail_ = std::make_unique<Rail>(members.part(rail), std::move(network), limits_.notice);
  }
  topology_ = {.hosts = {}, .ranks = members.size(), .host = members.rank};
  if (!node_) {
    for (const int rank : rail) topology_.hosts.push_back({rank});
    return;
  }
  name_ = cat("shm within ", hosts, " hosts and ", name_, " between them");
  learn_hosts(members);
}

// A rank knows only its own host and rail so far, which is all that an allreduce needs. By an
// allreduce, each rank tells the others the first rank of its host.
void Hosts::learn_hosts(const Membership& members) {
  topology_.hosts.resize(node_->hosts);
  topology_.host = static_cast<int>(
      rail_ ? std::ranges::find(node_->rail, members.rank) - node_->rail.begin() : 0);
  topology_.hosts[topology_.host] = node_->neighbours;
  topology_.place = node_->pipeline->members().rank;
  topology_.rails = node_->rails;

  const auto firsts = std::make_shared<std::vector<int>>(members.size());
  (*firsts)[members.rank] = node_->neighbours.front();
  auto payload = Arrays::allreduce_or(firsts->data(), firsts->size() * sizeof(int));
  payload.input_owner = payload.result_owner = firsts;
  Fault fault;
  members.while_meeting([&] {
    run({OpKind::barrier, 0}, payload, members.meeting_policy(), fault);
  });

  std::map<int, std::vector<int>> hosts;
  for (int rank = 0; rank < members.size(); ++rank) hosts[(*firsts)[rank]].push_back(rank);
  topology_.hosts.clear();
  for (auto& [first, ranks] : hosts) {
    if (first == node_->neighbours.front()) topology_.host = topology_.host_count();
    topology_.hosts.push_back(std::move(ranks));
  }
}

// The ranks meet within each host, and then along each rail. So a rank that is late, dead or out of
// step is named on the other hosts too.
void Hosts::run(const Header& header, Payload& payload, const WaitPolicy& wait_policy,
                Fault& fault) {
  const Schedule schedule(payload.shape, topology_, limits_);
  Route route{topology_,
              schedule,
              buffers_,
              rail_.get(),
              {header, wait_policy.within(wait_policy.timeout + relay_grace), fault},
              {header, wait_policy, fault}};
  if (node_) {
    route.for_hosts.policy = wait_policy.within(wait_policy.timeout + Rail::grace).checking([&] {
      node_->pipeline->check_alive(header);
    });
  }
  try {
    buffers_.open({header, wait_policy, fault}, buffer_bytes(payload.shape, schedule, topology_));
    run_pass(payload, route);
  } catch (const std::exception& error) {
    // Ctrl-C is this rank's alone, so the others get it in words.
    fault.set(is_a<Error>(std::current_exception())
                  ? std::current_exception()
                  : std::make_exception_ptr(Error(cat("a wait was cut short: ", error.what()))));
    give_up(payload, fault.error());
    throw;
  }
}

void Hosts::give_up(const Payload& payload, const std::exception_ptr& error) {
  abort(error);
  if (!rail_) return;
  rail_->withdraw(error);
  rail_->network().hang_up();
  if (rail_->network().can_cancel()) return;
  keep_for_good({payload.input_owner, payload.result_owner, buffers_.own(), rail_->memory()});
}

void Hosts::abort(const std::exception_ptr& error) {
  if (node_) node_->pipeline->abort(error);
}

}  // namespace brigade::hierarchical
