#include "optimizer/updater.h"

#include <algorithm>
#include <set>
#include <utility>

namespace brigade::optimizer {
namespace {

// A smaller tensor is not worth cutting.
constexpr std::size_t least_cut = 2048;

std::uint64_t new_id() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

// An even slice for each rank, or else all of it for the one with the least `load` so far.
std::vector<Slice> cut(const Tensor& tensor, std::vector<double>& loads) {
  const int ranks = static_cast<int>(loads.size());
  std::vector<Slice> slices(ranks);
  if (tensor.custom || tensor.count < least_cut) {
    const auto least = std::ranges::min_element(loads);
    *least += tensor.custom ? tensor.cost : static_cast<double>(tensor.count);
    slices[least - loads.begin()] = {0, tensor.count};
    return slices;
  }
  const Slicing slicing(tensor.count, 1, ranks, SIZE_MAX);
  for (int rank = 0; rank < ranks; ++rank) slices[rank] = slicing.slice(0, rank);
  return slices;
}

// The tensors by device, with the devices in the order in which they appear. Unlike their indices,
// that is the same on all ranks.
std::vector<std::vector<Tensor*>> by_device(std::span<Tensor> tensors, bool overlapping) {
  std::vector<std::vector<Tensor*>> lists;
  for (Tensor& tensor : tensors) {
    if (tensor.overlaps != overlapping) continue;
    const auto list =
        std::ranges::find(lists, tensor.device, [](const auto& one) { return one[0]->device; });
    (list == lists.end() ? lists.emplace_back() : *list).push_back(&tensor);
  }
  return lists;
}

}  // namespace

Updater::Updater(std::shared_ptr<Channel> channel)
    : id_(new_id()),
      channel_(std::move(channel)),
      alone_(channel_->members().part(std::array{rank()})),
      gpu_allocator_(channel_->group().gpu_allocator) {}

Updater::Updater(WaitPolicy wait_policy, GpuAllocator gpu_allocator)
    : id_(new_id()),
      alone_{.global_ranks = {0}, .wait_policy = std::move(wait_policy)},
      gpu_allocator_(std::move(gpu_allocator)) {}

Worker& Updater::worker(DeviceId device) {
  auto& worker = workers_[device];
  if (worker) return *worker;
  if (device.kind == DeviceId::Kind::host) return *(worker = make_host_worker(alone_));
#ifdef BRIGADE_HAS_CUDA
  return *(worker = make_gpu_worker(device, alone_, gpu_allocator_));
#else
  throw UsageError(cat("a tensor is on ", name_of(device), ", but brigade was built without CUDA. ",
                       "Put the CUDA Toolkit's nvcc on PATH, and build it again."));
#endif
}

bool Updater::has_placed(const Tensor& tensor) const {
  const auto* share = dynamic_cast<const Share*>(tensor.state.get());
  return share != nullptr &&
         share->purpose == Share::Purpose{id_, tensor.device, tensor.overlaps} &&
         (tensor.form().has & ~share->form.has).none();
}

Neighbours* Updater::neighbours_for(const Tensor& tensor) const {
  return neighbours_ && !tensor.overlaps ? neighbours_->get() : nullptr;
}

void Updater::update(std::span<Tensor> tensors, double factor, int threads,
                     const StepOptions& options) {
  if (tensors.empty()) return;
  try {
    if (!neighbours_) neighbours_ = ranks() > 1 ? Neighbours::connect(*channel_, threads) : nullptr;
    auto apart = by_device(tensors, false);
    if (ranks() == 1 && options.may_be_cut_later) {
      for (Tensors& list : apart) {
        std::erase_if(list,
                      [&](Tensor* tensor) { return start_on_host(*tensor, factor, options); });
      }
      std::erase_if(apart, [](const Tensors& list) { return list.empty(); });
    }
    const auto overlapping = by_device(tensors, true);
    for (const Tensors& list : apart) place(list);
    for (const Tensors& list : overlapping) place(list);
    for (const Tensors& list : apart) run(list, factor, options);
    for (const Tensors& list : overlapping) {
      for (Tensor* tensor : list) {
        if (tensor->before) tensor->before();
        run({tensor}, factor, options);
        if (tensor->after) tensor->after();
      }
    }
  } catch (const std::exception&) {
    if (neighbours_ && *neighbours_) (*neighbours_)->abort(std::current_exception());
    if (ranks() > 1) channel_->abort(std::current_exception());
    throw;
  }
}

// Takes the step of a GPU's tensor that has no state yet, and says whether it was such a one.
bool Updater::start_on_host(Tensor& tensor, double factor, const StepOptions& options) {
  if (tensor.state || tensor.device.kind == DeviceId::Kind::host || tensor.form().has.none()) {
    return false;
  }
  place({&tensor});
  run({&tensor}, factor, options);
  tensor.state = WholeState::copy_of(*tensor.state);
  return true;
}

// The tensors are on one device, and either all overlap or none does.
void Updater::place(const Tensors& tensors) {
  Tensors fresh = tensors;
  std::erase_if(fresh, [&](const Tensor* tensor) { return has_placed(*tensor); });
  if (fresh.empty()) return;
  // With the costly ones first, the loads end up close.
  std::ranges::stable_sort(fresh, std::greater(), &Tensor::cost);
  const Tensor& any = *fresh.front();
  Neighbours* neighbours = neighbours_for(any);
  std::vector<double> loads(neighbours != nullptr ? neighbours->members().size() : 1);
  std::vector<std::size_t> ends(loads.size());
  std::vector<std::shared_ptr<Share>> shares;
  for (const Tensor* tensor : fresh) {
    Form form = tensor->form();
    if (tensor->state) form.has |= tensor->state->form.has;
    shares.push_back(std::make_shared<Share>(form, Share::Purpose{id_, any.device, any.overlaps},
                                             cut(*tensor, loads), ends));
  }
  const auto arena = worker(any.device).allocate(std::ranges::max(ends), neighbours);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    shares[i]->fill(arena, fresh[i]->state.get());
    fresh[i]->state = shares[i];
  }
}

void Updater::run(const Tensors& tensors, double factor, const StepOptions& options) {
  const DeviceId device = tensors.front()->device;
  Neighbours* neighbours = neighbours_for(*tensors.front());
  // Each host has the same state, so only the first takes figures.
  const bool measures =
      options.figures_eps && (neighbours != nullptr ? neighbours->lead() : rank() == 0);
  std::set<Arena*> arenas;
  for (const Tensor* tensor : tensors) arenas.insert(&tensor->share().arena());
  for (Arena* arena : arenas) arena->begin_update();

  std::vector<Job> jobs;
  for (Tensor* tensor : tensors) {
    Job& job = jobs.emplace_back(Job{tensor, tensor->update(factor)});
    if (measures && tensor->is_adam()) job.figures = &tensor->figures;
    if (!tensor->custom) continue;
    if (job.update.count > 0) tensor->custom(job.update);
    job.update.formula = Formula::none;
  }
  worker(device).update(jobs, neighbours, options);

  for (Arena* arena : arenas) arena->end_update(options.stream(device));
  for (const Tensor* tensor : tensors) tensor->count_step();
}

}  // namespace brigade::optimizer
