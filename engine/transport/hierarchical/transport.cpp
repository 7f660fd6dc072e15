#include "transport/hierarchical/transport.h"

#include <brigade/error.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "trace/watch.h"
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
        device_(members_.wait_policy),
        rail_(node->rail.empty()
                  ? nullptr
                  : std::make_unique<Rail>(members_.part(node->rail), *node->pipeline,
                                           group.chunk_bytes, device_, std::move(network))),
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
    closing_ = true;
    if (pending_ == 0) return;
    abort(std::make_exception_ptr(
        Error(cat("group \"", members_.name, "\" was closed with an operation unfinished"))));
  }

  std::string name() const override { return name_; }
  Device& device() override { return device_; }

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
    const int global_root = members_.global_ranks.at(root);
    const auto& neighbours = topology_.host.members().global_ranks;
    const auto place =
        static_cast<int>(std::ranges::find(neighbours, global_root) - neighbours.begin());
    const bool here = place < std::ssize(neighbours);
    return run(
        {OpKind::broadcast, bytes, cat("bytes from ", global_root)}, here,
        [=, this](int root_host) {
          if (here) locally(shm::broadcast(topology_.host, data, bytes, place, "state"));
          if (leads()) rail_->broadcast(data, bytes, root_host);
          locally(here ? shm::barrier() : shm::broadcast(topology_.host, data, bytes, 0, "state"));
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
    device_.halt(std::move(error));
    if (!closing_) traced_.fail(device_.fault().error());
  }

 private:
  bool leads() const { return topology_.host.members().rank == 0; }

  void locally(const std::shared_ptr<shm::Task>& task) {
    topology_.host.submit(task, shm::Driver::caller);
    task->synchronize(topology_.relayed_timeout);
  }

  // The ranks meet within each host, and then along each rail. Returns the host with the root.
  int open(const Header& header, bool has_root) {
    try {
      const auto meeting = shm::barrier(header);
      topology_.host.submit(meeting, shm::Driver::caller);
      meeting->synchronize();
    } catch (const std::exception&) {
      if (rail_ && !device_.fault().is_set()) rail_->withdraw(std::current_exception());
      throw;
    }
    return rail_ ? rail_->announce(header, has_root) : -1;
  }

  EventPtr run(const Header& header, bool has_root, std::function<void(int root_host)> work) {
    ++pending_;
    const trace::Ticket ticket = traced_.queue(call_of(header));
    device_.enqueue(stream_.get(), [this, header, has_root, ticket, work = std::move(work)] {
      try {
        traced_.start(ticket, Clock::now());
        work(open(header, has_root));
        traced_.complete(ticket);
        --pending_;
      } catch (const std::exception&) {
        device_.keep_memory();  // the network may not have let go of it
        shared_->abort(std::current_exception());
        if (!closing_) traced_.fail(std::current_exception());
        throw;
      }
    });
    return device_.record(stream_.get());
  }

  Membership members_;
  std::string name_;
  HostDevice device_;
  std::unique_ptr<Rail> rail_;
  Topology topology_;
  std::unique_ptr<Transport> shared_;  // owns the host's pipeline, and makes the buckets
  trace::OpLog traced_{members_, "hierarchical"};
  std::atomic<int> pending_{0};
  std::atomic<bool> closing_{false};
  std::shared_ptr<void> stream_;  // last, so that it drains before the rest is destroyed
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Group& group, std::unique_ptr<shm::Node> node,
                                          std::unique_ptr<Network> network) {
  return std::make_unique<HierarchicalTransport>(group, std::move(node), std::move(network));
}

}  // namespace brigade::hierarchical
