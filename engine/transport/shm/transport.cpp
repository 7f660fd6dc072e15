#include "transport/shm/transport.h"

#include <utility>

#include "device/host.h"
#include "transport/shm/collectives.h"
#include "transport/shm/fused_pass.h"

namespace brigade::shm {
namespace {

// One segment for each rank holds all the buckets of a plan.
struct Segments {
  std::shared_ptr<Segment> own;
  Views peers;  // null at this rank
};

// A bucket's pages: its elements, and then its partial statistics.
struct Extent {
  ByteRange pages;
  std::size_t partials = 0;  // the offset of those within the pages
};

class SharedBucket final : public BucketMemory {
 public:
  SharedBucket(std::shared_ptr<const Segments> segments, Extent extent, int rank)
      : segments_(std::move(segments)), extent_(extent), rank_(rank) {
    for (const auto& peer : segments_->peers) {
      views_.push_back(peer ? view_at(peer.get() + extent.pages.offset) : BucketView{});
    }
    adopt(std::make_shared<UserView>(segments_->own, extent_.pages));
  }

  SharedBucket(const SharedBucket&) = delete;
  SharedBucket& operator=(const SharedBucket&) = delete;
  ~SharedBucket() override { own_->close(); }

  const std::shared_ptr<std::byte>& block() const override { return block_; }

  void retire(std::span<const ByteRange> kept) override {
    auto fresh = std::make_shared<UserView>(segments_->own, extent_.pages);
    own_->detach(kept);
    adopt(fresh);
  }

  void share_for(const EventPtr& operation) const { own_->share_for(operation); }
  std::span<const BucketView> views() const { return views_; }

 private:
  BucketView view_at(std::byte* pages) const {
    return {pages, reinterpret_cast<Statistics*>(pages + extent_.partials)};
  }

  void adopt(const std::shared_ptr<UserView>& view) {
    own_ = view.get();
    block_ = {view, view->data()};
    views_[rank_] = view_at(view->data());
  }

  std::shared_ptr<const Segments> segments_;
  Extent extent_;
  int rank_;
  std::vector<BucketView> views_;
  std::shared_ptr<std::byte> block_;
  UserView* own_ = nullptr;  // owned by block_
};

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(Node& node)
      : node_(node), pipeline_(*node.pipeline), device_(pipeline_.members().wait_policy) {}

  std::string name() const override {
    if (node_.threads == 0) return "shm, reducing inline";
    return cat("shm, reducing on ", node_.threads, node_.threads == 1 ? " thread" : " threads");
  }

  Device& device() override { return device_; }
  OpTracker& ops() override { return pipeline_.ops(); }
  bool overlaps() const override { return node_.driver() == Driver::helper; }

  std::vector<std::unique_ptr<BucketMemory>> allocate(
      std::span<const BucketShape> shapes) override {
    std::vector<Extent> extents;
    std::size_t bytes = 0;
    for (const BucketShape& shape : shapes) {
      const std::size_t partials = (shape.bytes() + 63) / 64 * 64;
      const std::size_t size = round_up_to_pages(partials + shape.slots * sizeof(Statistics));
      extents.push_back({{std::exchange(bytes, bytes + size), size}, partials});
    }

    try {
      auto segments = std::make_shared<Segments>();
      segments->own = std::make_shared<Segment>(create_segment(bytes));
      // The FdExchange needs the ranks to meet between exchanges, and a dead or failed peer shows
      // here.
      node_.meet({OpKind::barrier, 0}, pipeline_.members().wait_policy);
      segments->peers = node_.fd_exchange->exchange(*segments->own, bytes);
      std::vector<std::unique_ptr<BucketMemory>> buckets;
      buckets.reserve(extents.size());
      for (const Extent& extent : extents) {
        buckets.push_back(
            std::make_unique<SharedBucket>(segments, extent, pipeline_.members().rank));
      }
      return buckets;
    } catch (const std::exception&) {
      abort(std::current_exception());
      throw;
    }
  }

  EventPtr run(const Header& header, Payload payload) override {
    if (auto* arrays = std::get_if<Arrays>(&payload)) {
      return submit(make_task(pipeline_, header, std::move(*arrays)), Driver::caller);
    }
    auto& reduction = std::get<Reduction>(payload);
    const auto& bucket = static_cast<const SharedBucket&>(*reduction.memory);
    // Waking the helper costs more than a small bucket does.
    const bool small = reduction.count() * size_of(reduction.type) <= pipeline_.stage_bytes();
    const Driver driver = small && quiet() ? Driver::caller : node_.driver();
    const auto task = fused_pass(pipeline_, header, std::move(reduction), bucket.views());
    bucket.share_for(task);
    return submit(task, driver);
  }

  void progress() override {
    if (node_.driver() == Driver::caller) pipeline_.catch_up();
  }

  void abort(std::exception_ptr error) override { pipeline_.abort(std::move(error)); }

 private:
  bool quiet() const { return !last_ || last_->done(); }

  EventPtr submit(const std::shared_ptr<Task>& task, Driver driver) {
    pipeline_.submit(task, driver);
    return last_ = task;
  }

  Node& node_;
  Pipeline& pipeline_;
  HostDevice device_;
  EventPtr last_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(Node& node) {
  return std::make_unique<ShmTransport>(node);
}

}  // namespace brigade::shm
