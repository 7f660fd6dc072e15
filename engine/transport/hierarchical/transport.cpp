#include "transport/hierarchical/transport.h"

#include <algorithm>
#include <utility>

#include "transport/hierarchical/pass.h"
#include "transport/shm/collectives.h"
#include "transport/shm/transport.h"

namespace brigade::hierarchical {
namespace {

// Longer than a rail waits, so that the rank that knows the cause of a delay reports it first.
constexpr std::chrono::seconds relay_grace{3};

// Every operation runs on one stream, so the caller never waits and backward goes on.
class HierarchicalTransport final : public Transport {
 public:
  HierarchicalTransport(const Group& group, std::unique_ptr<shm::Node> node,
                        std::unique_ptr<Network> network)
      : members_(group.members),
        name_(cat("shm within ", node->hosts, " hosts and ", network->name(), " between them")),
        neighbours_(node->neighbours),
        device_(members_.wait_policy),
        rail_(node->rail.empty()
                  ? nullptr
                  : std::make_unique<Rail>(members_.part(node->rail), *node->pipeline, ops_,
                                           std::move(network), group.chunk_bytes)),
        topology_{*node->pipeline,
                  rail_.get(),
                  node->rails,
                  node->hosts,
                  std::min(2 * group.chunk_bytes, group.scratch_bytes / 4 / node->hosts),
                  members_.wait_policy.timeout + relay_grace},
        shared_(shm::make_transport(std::move(node))),
        stream_(device_.make_stream()) {}

  // An abort tells the host's other ranks that this one failed, so an idle rank just leaves.
  ~HierarchicalTransport() override {
    const auto error = ops_.shut_down();
    if (!ops_.idle()) abort(error);
  }

  std::string name() const override { return name_; }
  Device& device() override { return device_; }
  OpTracker& ops() override { return ops_; }

  std::vector<std::unique_ptr<BucketMemory>> allocate(
      std::span<const BucketShape> shapes) override {
    try {
      // Unlike the waits within a host, this one can be interrupted.
      run({OpKind::barrier, 0}, false, [this](int) { locally(shm::barrier()); })->synchronize();
      return shared_->allocate(shapes);
    } catch (const std::exception&) {
      abort(std::current_exception());
      throw;
    }
  }

  EventPtr reduce(Reduction job) override {
    for (const EventPtr& event : job.pre) event->block(stream_.get());
    const Header header = job.header();
    return run(header, false,
               [this, job = std::move(job)](int) { hierarchical::reduce(topology_, job); });
  }

  // To the first rank of the root's host, along the first rail, and on to the other hosts' ranks.
  EventPtr broadcast(void* data, std::size_t bytes, int root, EventPtr pre) override {
    pre->block(stream_.get());
    const auto place = static_cast<int>(std::ranges::find(neighbours_, root) - neighbours_.begin());
    const bool here = place < std::ssize(neighbours_);
    return run(
        {OpKind::broadcast, bytes, cat("bytes from ", members_.global_ranks.at(root))}, here,
        [=, this](int root_host) {
          if (here) locally(shm::broadcast(topology_.host, data, bytes, place, "state"));
          if (leads()) rail_->broadcast(data, bytes, root_host);
          locally(here ? shm::barrier() : shm::broadcast(topology_.host, data, bytes, 0, "state"));
        });
  }

  // Within each host, along the first rail, and from its ranks to the others.
  EventPtr all_gather(void* blocks, std::size_t bytes, EventPtr pre, OpKind purpose) override {
    pre->block(stream_.get());
    return run({purpose, bytes}, false, [=, this](int) {
      locally(shm::allgather_blocks(topology_.host, blocks, bytes, neighbours_));
      if (leads()) rail_->gather_hosts(static_cast<std::byte*>(blocks), bytes, neighbours_);
      locally(shm::broadcast(topology_.host, blocks, bytes * members_.size(), 0, "state"));
    });
  }

  EventPtr allreduce_or(std::span<std::uint8_t> flags) override {
    return run({OpKind::allreduce_or, flags.size()}, false, [=, this](int) {
      locally(shm::allreduce_or(topology_.host, flags));
      if (leads()) rail_->allreduce_or(flags);
      locally(shm::broadcast(topology_.host, flags.data(), flags.size(), 0, "flags"));
    });
  }

  void abort(std::exception_ptr error) override {
    device_.fault().set(error);
    shared_->abort(error);
    ops_.abort(error);
  }

 private:
  bool leads() const { return topology_.host.members().rank == 0; }

  void locally(const std::shared_ptr<shm::Task>& task) {
    topology_.host.submit(task, shm::Driver::caller);
    task->synchronize(topology_.relayed_timeout);
  }

  // The ranks meet within each host, and then along each rail. Returns the host with the root.
  int open(bool has_root) {
    try {
      const auto meeting = shm::barrier(ops_.running());
      topology_.host.submit(meeting, shm::Driver::caller);
      meeting->synchronize();
    } catch (const std::exception&) {
      if (rail_ && !device_.fault().is_set()) rail_->withdraw(std::current_exception());
      throw;
    }
    return rail_ ? rail_->announce(has_root) : -1;
  }

  EventPtr run(const Header& header, bool has_root, std::function<void(int root_host)> work) {
    ops_.begin(stream_.get(), header);
    ops_.enqueue(stream_.get(), [this, has_root, work = std::move(work)] {
      try {
        work(open(has_root));
      } catch (const std::exception&) {
        shared_->abort(std::current_exception());
        throw;
      }
    });
    return ops_.end(stream_.get());
  }

  Membership members_;
  std::string name_;
  std::vector<int> neighbours_;  // the ranks of this host
  HostDevice device_;
  HostOpTracker ops_{members_, "hierarchical", HeaderCheck::at_once, device_};
  std::unique_ptr<Rail> rail_;
  Topology topology_;
  std::unique_ptr<Transport> shared_;  // owns the host's pipeline, and makes the buckets

  std::shared_ptr<void> stream_;  // last, so that it drains before the rest is destroyed
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Group& group, std::unique_ptr<shm::Node> node,
                                          std::unique_ptr<Network> network) {
  return std::make_unique<HierarchicalTransport>(group, std::move(node), std::move(network));
}

}  // namespace brigade::hierarchical
