#include "torch/backend/nccl.h"

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/thread.h"
#include "torch/internals.h"
#include "trace/watch.h"

namespace brigade::backend {

// Through Python, so that one build serves a torch with CUDA and one without.
c10::intrusive_ptr<c10d::Backend> open_nccl(
    const TorchStore& store, const Membership& members,
    const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  namespace py = pybind11;
  const auto own_store =
      TorchStore(c10::make_intrusive<c10d::PrefixStore>(members.watch->key() + "/nccl", store));
  const py::gil_scoped_acquire gil;
  const auto distributed = py::module_::import("torch.distributed");
  if (!distributed.attr("is_nccl_available")().cast<bool>() ||
      py::module_::import("torch.cuda").attr("device_count")().cast<int>() == 0) {
    return {};
  }
  const auto usual = distributed.attr("ProcessGroupNCCL");
  const auto chosen =
      options ? py::module_::import("copy").attr("copy")(options) : usual.attr("Options")();
  // Where torch has this option, its usual class would connect at once, on a GPU that it guesses.
  // With the option, a first send would wait for all members. The lazy class connects that pair.
  const bool eager = py::hasattr(chosen, "lazy_init");
  if (eager) chosen.attr("lazy_init") = true;
  const py::object type = eager ? distributed.attr("ProcessGroupNCCLLazy") : usual;
  chosen.attr(internals::options_timeout) = members.wait_policy.timeout.now();
  chosen.attr("global_ranks_in_group") = members.global_ranks;
  chosen.attr("group_name") = members.name;
  const auto made = type(own_store, members.rank, members.size(), chosen);
  return c10::intrusive_ptr<c10d::Backend>::reclaim_copy(made.cast<c10d::Backend*>());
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
