#include "torch/gloo.h"

#include <brigade/error.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <condition_variable>
#include <mutex>
#include <tuple>
#include <utility>

#include "torch/gil.h"

namespace brigade {

std::exception_ptr gloo_failure(const std::string& place, const std::string& cause) {
  if (cause.find("Timed out") == std::string::npos) {
    return std::make_exception_ptr(PeerError(cat(place, " failed in Gloo: ", cause)));
  }
  return std::make_exception_ptr(
      TimeoutError(cat(place, " waited in Gloo for a rank that did not arrive: ", cause)));
}

class Gloo::Following final : public Request {
 public:
  Following(const Gloo& gloo, c10::intrusive_ptr<c10d::Work> work)
      : work_(std::move(work)), place_(gloo.place_), patience_(gloo.patience_) {
    ++*gloo.unfinished_;
    work_->getFuture()->addCallback(
        [end = end_, unfinished = gloo.unfinished_](c10::ivalue::Future&) {
          --*unfinished;
          const std::lock_guard lock(end->mutex);
          end->reached = true;
          end->news.notify_all();
        });
  }

  bool done() override {
    if (!end_->reached) return false;
    const auto future = work_->getFuture();
    if (!future->hasError()) return true;
    std::rethrow_exception(
        gloo_failure(place_, future->tryRetrieveErrorMessage() + patience_.explanation()));
  }

  bool sleep(Clock::duration limit) override {
    std::unique_lock lock(end_->mutex);
    end_->news.wait_for(lock, limit, [&] { return end_->reached.load(); });
    return true;
  }

 private:
  struct End {
    std::mutex mutex;
    std::condition_variable news;
    std::atomic<bool> reached{false};
  };

  c10::intrusive_ptr<c10d::Work> work_;
  std::string place_;
  const Patience& patience_;
  std::shared_ptr<End> end_ = std::make_shared<End>();
};

Gloo::Gloo(const TorchStore& store, const Membership& members)
    : place_(cat(members.describe(members.rank), " of group \"", members.name, "\"")),
      patience_(members.patience) {
  namespace py = pybind11;
  const auto own_store = fresh_store(store, members);
  {
    // torch's wheels lack Gloo's headers, so only Python can name the class.
    const py::gil_scoped_acquire gil;
    const auto made = py::module_::import("torch.distributed")
                          .attr("ProcessGroupGloo")(own_store, members.rank, members.size(),
                                                    members.patience.timeout);
    backend_ = c10::intrusive_ptr<c10d::Backend>::reclaim_copy(made.cast<c10d::Backend*>());
  }
  // Rank 0 may serve the store, and must not leave with it while others are connecting.
  const WithoutGil released;
  backend_->barrier()->wait();
}

Gloo::~Gloo() {
  // Gloo cannot cancel, and its destructor would sit out the timeout of what was abandoned.
  if (*unfinished_ > 0) std::ignore = backend_.release();
  const WithoutGil released;
  backend_.reset();
}

std::unique_ptr<Request> Gloo::follow(c10::intrusive_ptr<c10d::Work> work) const {
  return std::make_unique<Following>(*this, std::move(work));
}

namespace {

class GlooNetwork final : public Network {
 public:
  GlooNetwork(const TorchStore& store, const Membership& members)
      : gloo_(store, members), rank_(members.rank), size_(members.size()) {}

  const char* name() const override { return "gloo"; }
  bool can_sum(DType /*type*/) const override { return true; }

  std::unique_ptr<Request> sum(void* data, std::size_t count, DType type) override {
    constexpr std::array types{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
    std::vector tensors{borrow(data, count, types.at(static_cast<std::size_t>(type)))};
    return gloo_.follow(gloo_->allreduce(tensors));
  }

  std::unique_ptr<Request> all_to_all(const void* send, void* receive, std::size_t bytes) override {
    auto input = borrow(const_cast<void*>(send), bytes * size_);
    auto output = borrow(receive, bytes * size_);
    std::vector<std::int64_t> even;
    return gloo_.follow(gloo_->alltoall_base(output, input, even, even));
  }

  std::unique_ptr<Request> all_gather(void* blocks, std::size_t bytes) override {
    auto input = borrow(static_cast<std::byte*>(blocks) + bytes * rank_, bytes);
    auto output = borrow(blocks, bytes * size_);
    return gloo_.follow(gloo_->_allgather_base(output, input));
  }

  std::unique_ptr<Request> broadcast(void* data, std::size_t bytes, int root) override {
    std::vector tensors{borrow(data, bytes)};
    return gloo_.follow(gloo_->broadcast(tensors, {.rootRank = root}));
  }

 private:
  static at::Tensor borrow(void* data, std::size_t count, at::ScalarType type = at::kByte) {
    const c10::InferenceMode ordinary(false);  // Gloo's threads write it
    return at::from_blob(data, {static_cast<std::int64_t>(count)}, at::dtype(type));
  }

  Gloo gloo_;
  int rank_;
  int size_;
};

}  // namespace

std::unique_ptr<Network> open_gloo_network(const TorchStore& store, const Membership& members) {
  return std::make_unique<GlooNetwork>(store, members);
}

}  // namespace brigade
