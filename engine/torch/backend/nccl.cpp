#include "torch/backend/nccl.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "core/thread.h"
#include "torch/gil.h"
#include "torch/internals.h"
#include "trace/watch.h"

namespace brigade::backend {

namespace py = pybind11;

bool Nccl::is_available() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("torch.distributed").attr("is_nccl_available")().cast<bool>() &&
         py::module_::import("torch.cuda").attr("device_count")().cast<int>() > 0;
}

Nccl::Nccl(const TorchStore& store, const Membership& members,
           c10::intrusive_ptr<c10d::Backend::Options> options)
    : store_(c10::make_intrusive<c10d::PrefixStore>(members.watch->key() + "/nccl", store)),
      members_(members),
      options_(std::move(options)) {}

// Through Python, so that one build serves a torch with CUDA and one without.
Nccl::Backend Nccl::open(c10::Device gpu, bool eager) {
  if (Backend made = if_open()) return made;
  const WithoutGil released;
  const std::lock_guard opening(opening_);
  if (Backend made = if_open()) return made;

  const py::gil_scoped_acquire gil;
  const auto distributed = py::module_::import("torch.distributed");
  py::object type = distributed.attr("ProcessGroupNCCL");
  const auto chosen =
      options_ ? py::module_::import("copy").attr("copy")(options_) : type.attr("Options")();
  chosen.attr(internals::options_timeout) = members_.wait_policy.timeout.now();
  chosen.attr("global_ranks_in_group") = members_.global_ranks;
  chosen.attr("group_name") = members_.name;
  py::dict binding;
  if (py::hasattr(chosen, "lazy_init")) {
    // The usual class would have a first send wait for all members. This one connects the pair.
    type = distributed.attr("ProcessGroupNCCLLazy");
    chosen.attr("lazy_init") = !eager;
    binding["device_id"] = gpu;
  }
  const py::object object = type(store_, members_.rank, members_.size(), chosen, **binding);
  auto made = Backend::reclaim_copy(object.cast<c10d::Backend*>());
  for (const auto& setting : std::exchange(settings_, {})) setting(*made);
  const std::lock_guard lock(mutex_);
  return backend_ = made;
}

Nccl::Backend Nccl::if_open() {
  const std::lock_guard lock(mutex_);
  return backend_;
}

void Nccl::configure(const std::function<void(c10d::Backend&)>& setting) {
  const WithoutGil released;
  const std::lock_guard opening(opening_);
  const Backend made = if_open();
  made ? setting(*made) : settings_.push_back(setting);
}

void Nccl::extend_timeout(std::chrono::milliseconds by) {
  configure([by](c10d::Backend& made) {
    const py::gil_scoped_acquire gil;
    py::cast(Backend::reclaim_copy(&made)).attr(internals::extend_timeout)(by);
  });
}

// An abort can wait for another communicator's kernel, so all must begin before any is waited for.
// NCCL's own grouping of calls does not do that: it is for one thread, and torch aborts on another.
void abort_together(const std::vector<c10d::Backend*>& backends, std::chrono::milliseconds grace) {
  using namespace std::chrono_literals;
  try {
    const auto stream = grace > 0ms ? internals::cuda_stream_in_use() : std::nullopt;
    const auto deadline = Clock::now() + grace;
    while (stream && !stream->query() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  } catch (const c10::Error&) {
    // The GPU has failed, so its work will not finish.
  }
  std::vector<std::future<void>> aborts;
  aborts.reserve(backends.size());
  for (c10d::Backend* backend : backends) {
    const auto held = c10::intrusive_ptr<c10d::Backend>::reclaim_copy(backend);
    aborts.push_back(run_with_timeout<void>([held] { held->abort(); }, 0ms));
  }
  const auto deadline = Clock::now() + 10s;
  for (const auto& abort : aborts) abort.wait_until(deadline);
}

}  // namespace brigade::backend
