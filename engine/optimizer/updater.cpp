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

// The tensors that have yet to step, by device, with the devices in the order in which they appear.
// Unlike their indices, that is the same on all ranks.
std::vector<std::vector<Tensor*>> by_device(std::span<Tensor> tensors, bool overlapping) {
  std::vector<std::vector<Tensor*>> lists;
  for (Tensor& tensor : tensors) {
    if (tensor.stepped || tensor.overlaps != overlapping) continue;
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
      alone_(channel_->group().past_abort(channel_->members().part(std::array{rank()}))),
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

std::vector<Share*> Updater::shares_among(std::span<const std::shared_ptr<State>> states) const {
  std::vector<Share*> shares;
  for (const auto& state : states) {
    auto* share = dynamic_cast<Share*>(state.get());
    if (share != nullptr && share->purpose.updater == id_) shares.push_back(share);
  }
  std::ranges::sort(shares, {}, &Share::serial);
  return shares;
}

Channel* Updater::neighbours_for(bool whole) const {
  return channel_ && !whole ? channel_->within_host() : nullptr;
}

void Updater::meet(Channel* neighbours) {
  if (neighbours != nullptr) neighbours->run({OpKind::optimizer_update, 0}, {});
}

void Updater::abort(const std::exception_ptr& error) {
  if (ranks() > 1) channel_->abort(error);
}

void Updater::move(std::span<Share* const> shares, const StepOptions& options) {
  std::vector<Share*> left(shares.begin(), shares.end());
  while (!left.empty()) {
    const Share::Purpose purpose = left.front()->purpose;
    const auto differs = [&](const Share* share) { return share->purpose != purpose; };
    const std::span moved(std::stable_partition(left.begin(), left.end(), differs), left.end());
    std::vector<std::size_t> ends(moved.front()->slices.size());
    std::vector<Share> copies;
    for (const Share* share : moved) {
      copies.emplace_back(share->form, purpose, share->serial, share->slices, ends);
    }
    Channel* neighbours = neighbours_for(purpose.whole);
    const auto arena = worker(purpose.device).allocate(std::ranges::max(ends), neighbours);
    arena->begin_update();
    for (std::size_t i = 0; i < copies.size(); ++i) copies[i].fill(arena, moved[i]);
    arena->end_update(options.stream(purpose.device));
    meet(neighbours);  // until then a peer's block may be empty
    for (std::size_t i = 0; i < copies.size(); ++i) moved[i]->move_to(copies[i]);
    left.resize(left.size() - moved.size());
  }
}

void Updater::prepare(std::span<Tensor> tensors, double factor, int threads,
                      const StepOptions& options) {
  if (ranks() == 1 && options.may_be_cut_later) {
    for (Tensor& tensor : tensors) start_on_host(tensor, factor, options);
  }
  for (const bool overlapping : {false, true}) {
    for (const Tensors& list : by_device(tensors, overlapping)) {
      place(list);
      for (Tensor* tensor : list) find_direction(*tensor, factor);
      worker(list.front()->device).prepare(list, neighbours_for(overlapping), threads);
    }
  }
  // A rank that has failed so far finds the state as it was, since no neighbour gets past this.
  meet(neighbours_for(false));
}

std::exception_ptr Updater::update(std::span<Tensor> tensors, double factor,
                                   const StepOptions& options) {
  Fault first;
  try {
    for (const Tensors& list : by_device(tensors, false)) {
      if (auto error = run(list, factor, options)) first.set(std::move(error));
    }
    for (const Tensors& list : by_device(tensors, true)) {
      for (Tensor* tensor : list) {
        if (tensor->before) tensor->before();
        run({tensor}, factor, options);
        if (tensor->after) tensor->after();
      }
    }
  } catch (const std::exception&) {
    first.set(std::current_exception());
  }
  return first.error();
}

// Takes the step of a GPU's tensor that has no state yet, if it is such a one.
void Updater::start_on_host(Tensor& tensor, double factor, const StepOptions& options) {
  if (tensor.state || tensor.overlaps || tensor.device.kind == DeviceId::Kind::host ||
      tensor.form().has.none()) {
    return;
  }
  place({&tensor});
  find_direction(tensor, factor);
  run({&tensor}, factor, options);
  tensor.state = WholeState::copy_of(*tensor.state);
}

// The tensors are on one device, and either all overlap or none does.
void Updater::place(const Tensors& tensors) {
  Tensors fresh = tensors;
  std::erase_if(fresh, [&](const Tensor* tensor) { return has_placed(*tensor); });
  if (fresh.empty()) return;
  // With the costly ones first, the loads end up close.
  std::ranges::stable_sort(fresh, std::greater(), &Tensor::cost);
  const Tensor& any = *fresh.front();
  Channel* neighbours = neighbours_for(any.overlaps);
  std::vector<double> loads(neighbours != nullptr ? neighbours->members().size() : 1);
  std::vector<std::size_t> ends(loads.size());
  std::vector<std::shared_ptr<Share>> shares;
  for (const Tensor* tensor : fresh) {
    Form form = tensor->form();
    if (tensor->state) form.has |= tensor->state->form.has;
    shares.push_back(std::make_shared<Share>(form, Share::Purpose{id_, any.device, any.overlaps},
                                             ++shares_, cut(*tensor, loads), ends));
  }
  const auto arena = worker(any.device).allocate(std::ranges::max(ends), neighbours);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    shares[i]->fill(arena, fresh[i]->state.get());
    fresh[i]->state = shares[i];
  }
}

void Updater::find_direction(Tensor& tensor, double factor) const {
  const Share& share = tensor.share();
  if (!tensor.custom || share.own().size() == 0) return;
  const Job job{&tensor, tensor.update(factor)};
  tensor.direction = tensor.custom(job.part(share.arena().rank(), share.own()));
}

std::exception_ptr Updater::run(const Tensors& tensors, double factor, const StepOptions& options) {
  const DeviceId device = tensors.front()->device;
  Channel* neighbours = neighbours_for(tensors.front()->overlaps);
  // Each host has the same state, so only the first takes figures.
  const int first = (neighbours != nullptr ? neighbours->members() : alone_).global_ranks.front();
  const bool measures =
      options.figures_eps && (!channel_ || first == channel_->members().global_ranks.front());
  std::set<Arena*> arenas;
  std::vector<Job> jobs;
  for (Tensor* tensor : tensors) {
    arenas.insert(&tensor->share().arena());
    jobs.push_back({tensor, tensor->update(factor),
                    measures && tensor->is_adam() ? &tensor->figures : nullptr});
  }
  for (Arena* arena : arenas) arena->begin_update();
  auto error = worker(device).update(jobs, neighbours, options);
  for (Arena* arena : arenas) arena->end_update(options.stream(device));
  for (Tensor* tensor : tensors) {
    tensor->count_step();
    tensor->direction = nullptr;
  }
  return error;
}

}  // namespace brigade::optimizer
