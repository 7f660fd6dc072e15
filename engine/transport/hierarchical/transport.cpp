#include "transport/hierarchical/transport.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "core/caller.h"
#include "device/host.h"
#include "transport/hierarchical/pass.h"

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

// Buckets go on a stream, so that backward goes on meanwhile. A caller that waits at once does the
// work itself, which spares two wake-ups.
class HierarchicalTransport final : public Transport {
 public:
  // `rail` lists the ranks that `network` connects. It is empty if this rank is in no rail.
  HierarchicalTransport(const Group& group, shm::Node* node, const std::vector<int>& rail,
                        std::unique_ptr<Network> network)
      : members_(group.members),
        node_(node),
        network_name_(network->name()),
        limits_(limits_for(group, *network, node != nullptr ? node->hosts : members_.size())) {
    if (!rail.empty()) {
      rail_ = std::make_unique<Rail>(members_.part(rail), std::move(network), limits_.notice);
    }
    if (node != nullptr) {
      learn_hosts();
    } else {
      for (const int rank : rail) topology_.hosts.push_back({rank});
    }
  }

  // An abort tells the peers that this rank failed, so an idle one just leaves.
  ~HierarchicalTransport() override {
    const auto error = ops_.shut_down();
    if (on_stream_ > 0) abort(error);
  }

  std::string name() const override {
    if (node_ == nullptr) return network_name_;
    return cat("shm within ", node_->hosts, " hosts and ", network_name_, " between them");
  }
  Device& device() override { return device_; }
  OpTracker& ops() override { return ops_; }

  EventPtr run(const Header& header, Payload payload) override {
    const auto* arrays = std::get_if<Arrays>(&payload);
    if (arrays != nullptr && arrays->awaited && on_stream_ == 0) {
      device_.fault().check();
      const Blocked blocked;
      carry_out(ops_.queue(header), payload, members_.wait_policy.within(arrays->awaited));
      return device_.record(nullptr);
    }
    if (!stream_) stream_ = device_.make_stream();
    ++on_stream_;
    device_.enqueue(stream_.get(), [this, op = ops_.queue(header), payload = std::move(payload)] {
      callers::take_role(callers::Role::helper);
      // Ctrl-C is for the thread that waits for the stream.
      carry_out(op, payload,
                {members_.wait_policy.timeout, {}, members_.wait_policy.explain, true});
      --on_stream_;
    });
    return device_.record(stream_.get());
  }

  void abort(std::exception_ptr error) override {
    device_.fault().set(error);
    if (node_ != nullptr) node_->pipeline->abort(error);
    device_.halt(error);
    ops_.fail(error);
  }

 private:
  // A rank knows only its own host and rail so far, which is all that an allreduce needs. By an
  // allreduce, each rank tells the others the first rank of its host.
  void learn_hosts() {
    const auto& rail = node_->rail;
    topology_.hosts.resize(node_->hosts);
    topology_.host =
        static_cast<int>(rail_ ? std::ranges::find(rail, members_.rank) - rail.begin() : 0);
    topology_.hosts[topology_.host] = node_->neighbours;
    topology_.place = node_->pipeline->members().rank;
    topology_.rails = node_->rails;

    std::vector<int> firsts(members_.size());
    firsts[members_.rank] = node_->neighbours.front();
    const Payload payload = Arrays::allreduce(firsts.data(), firsts.size(),
                                              reduce_kernel(Buffer::Type::int32, Operator::sum));
    members_.while_meeting([&] { move({OpKind::barrier, 0}, payload, members_.meeting_policy()); });

    std::map<int, std::vector<int>> hosts;
    for (int rank = 0; rank < members_.size(); ++rank) hosts[firsts[rank]].push_back(rank);
    topology_.hosts.clear();
    for (auto& [first, ranks] : hosts) {
      if (first == node_->neighbours.front()) topology_.host = topology_.host_count();
      topology_.hosts.push_back(std::move(ranks));
    }
  }

  // A failure is reported here, because nobody may ever ask for the operation's result.
  void carry_out(const Op& op, const Payload& payload, const WaitPolicy& wait_policy) {
    ops_.log.start(op.ticket, Clock::now());
    try {
      move(op.header, payload, wait_policy.checking([this] { ops_.log.check_neighbours(); }));
    } catch (const std::exception&) {
      ops_.fail(lasting(std::current_exception()));
      throw;
    }
    ops_.log.complete(op.ticket);
  }

  // The ranks meet within each host, and then along each rail. So a rank that is late, dead or out
  // of step is named on the other hosts too.
  void move(const Header& header, const Payload& payload, const WaitPolicy& wait_policy) {
    Fault& fault = device_.fault();
    const auto cells = cells_of(payload, topology_);
    const Schedule schedule(cells->shape, topology_, limits_);
    Route route{topology_,
                schedule,
                buffers_,
                rail_.get(),
                {header, wait_policy.within(wait_policy.timeout + relay_grace), fault},
                {header, wait_policy, fault}};
    if (node_ != nullptr) {
      route.for_hosts.policy = wait_policy.within(wait_policy.timeout + Rail::grace).checking([&] {
        node_->pipeline->check_alive(header);
      });
    }
    try {
      buffers_.open({header, wait_policy, fault}, buffer_bytes(cells->shape, schedule, topology_));
      run_pass(*cells, route);
    } catch (const std::exception&) {
      fault.set(lasting(std::current_exception()));
      give_up(*cells, fault.error());
      throw;
    }
  }

  // Tells the ranks of this host, and then the other hosts.
  void give_up(const Cells& cells, const std::exception_ptr& error) {
    if (node_ != nullptr) node_->pipeline->abort(error);
    if (!rail_) return;
    rail_->withdraw(error);
    rail_->network().hang_up();
    if (rail_->network().can_cancel()) return;
    keep_for_good({cells.input_owner, cells.result_owner, buffers_.own(), rail_->memory()});
  }

  const Membership members_;
  shm::Node* const node_;
  const std::string network_name_;
  const Limits limits_;
  HostDevice device_{members_.wait_policy};
  OpTracker ops_{members_, node_ != nullptr ? "hierarchical" : network_name_, HeaderCheck::at_once,
                 device_.fault()};
  Topology topology_{.hosts = {}, .ranks = members_.size(), .host = members_.rank};
  Buffers buffers_{node_};
  std::unique_ptr<Rail> rail_;
  std::atomic<int> on_stream_{0};  // operations that have not ended there
  std::shared_ptr<void> stream_;   // last, so that it drains before the rest is destroyed
};

}  // namespace

std::unique_ptr<Transport> make_transport(Group& group, shm::Node* node) {
  const auto rail = node != nullptr ? node->rail : first_ranks(group.members.size());
  auto network = group.open_network(rail.empty() ? std::vector{group.members.rank} : rail);
  return std::make_unique<HierarchicalTransport>(group, node, rail, std::move(network));
}

}  // namespace brigade::hierarchical
