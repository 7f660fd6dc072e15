#include "transport/hierarchical/transport.h"

#include <utility>

#include "transport/hierarchical/arrays.h"
#include "transport/hierarchical/gradients.h"
#include "transport/hierarchical/hosts.h"

namespace brigade::hierarchical {
namespace {

// Every operation runs on one stream, so the caller never waits and backward goes on.
class HierarchicalTransport final : public Transport {
 public:
  HierarchicalTransport(Group& group, std::unique_ptr<shm::Node> node)
      : members_(group.members),
        wait_policy_(members_.wait_policy),
        device_(members_.wait_policy),
        hosts_(group, std::move(node)),
        stream_(device_.make_stream()) {
    // Ctrl-C is for the thread that waits for the stream. The stream's own looks for dead ranks.
    wait_policy_.interrupt = [this] { ops_.log.check_neighbours(); };
    wait_policy_.beside_compute = true;
  }

  // An abort tells the peers that this rank failed, so an idle one just leaves.
  ~HierarchicalTransport() override {
    const auto error = ops_.shut_down();
    if (!ops_.idle()) abort(error);
  }

  std::string name() const override { return hosts_.name(); }
  Device& device() override { return device_; }
  OpTracker& ops() override { return ops_; }

  std::vector<std::unique_ptr<BucketMemory>> allocate(
      std::span<const BucketShape> shapes) override {
    return private_buckets(device_, shapes);
  }

  EventPtr reduce(Reduction job) override {
    for (const EventPtr& event : job.pre) event->block(stream_.get());
    const Header header = job.header();
    return run(header, [this, job = std::move(job)] { return Gradients(job, hosts_.topology()); });
  }

  EventPtr broadcast(void* data, std::size_t bytes, int root, EventPtr pre) override {
    pre->block(stream_.get());
    return run({OpKind::broadcast, bytes, cat("bytes from ", members_.global_ranks.at(root))},
               [=, this] { return Arrays::broadcast(data, bytes, root, members_.rank); });
  }

  EventPtr all_gather(void* blocks, std::size_t bytes, EventPtr pre, OpKind purpose) override {
    pre->block(stream_.get());
    std::vector<void*> outputs(members_.size());
    for (std::size_t rank = 0; rank < outputs.size(); ++rank) {
      outputs[rank] = static_cast<std::byte*>(blocks) + rank * bytes;
    }
    return run({purpose, bytes},
               [=, this] { return Arrays::all_gather(outputs[members_.rank], outputs, bytes); });
  }

  EventPtr allreduce(void* data, std::size_t count, Exact exact, EventPtr pre) override {
    pre->block(stream_.get());
    const std::size_t width = size_of(exact.type);
    const Shape shape{Pattern::allreduce, count, 0, width, width, width};
    return run({OpKind::allreduce, count, exact.name()},
               [=] { return Arrays(shape, {data}, {data}, exact, exact); });
  }

  EventPtr barrier(const Header& header) override { return run(header, Arrays::barrier); }

  EventPtr allreduce_or(std::span<std::uint8_t> flags) override {
    return run({OpKind::allreduce_or, flags.size()},
               [=] { return Arrays::allreduce_or(flags.data(), flags.size()); });
  }

  void abort(std::exception_ptr error) override {
    device_.fault().set(error);
    hosts_.abort(error);
    ops_.abort(error);
  }

 private:
  template <class MakePayload>
  EventPtr run(const Header& header, MakePayload make_payload) {
    ops_.begin(stream_.get(), header);
    ops_.enqueue(stream_.get(), [this, make_payload = std::move(make_payload)] {
      auto payload = make_payload();
      hosts_.run(ops_.running(), payload, wait_policy_, device_.fault());
    });
    return ops_.end(stream_.get());
  }

  const Membership members_;
  WaitPolicy wait_policy_;
  HostDevice device_;
  Hosts hosts_;
  HostOpTracker ops_{members_, hosts_.carrier(), HeaderCheck::at_once, device_};
  std::shared_ptr<void> stream_;  // last, so that it drains before the rest is destroyed
};

}  // namespace

std::unique_ptr<Transport> make_transport(Group& group, std::unique_ptr<shm::Node> node) {
  return std::make_unique<HierarchicalTransport>(group, std::move(node));
}

}  // namespace brigade::hierarchical
