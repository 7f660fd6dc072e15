#include "torch/optim/stepper.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <tuple>
#include <unordered_map>

#include "torch/gil.h"
#include "torch/group.h"
#include "torch/optim/flat.h"
#include "torch/profiler.h"

namespace brigade::optim {
namespace {

using ddp::Identity;
using ddp::identity_of;
using ddp::Replica;

// Where a parameter's gradient was last averaged.
struct Source {
  const Wrapper* wrapper = nullptr;
  std::uint64_t round = 0;
  std::string name{};
};

// A wrapper counts from its first round. Before that the ranks need not be in step, as when
// torch.distributed.checkpoint fills an empty optimizer by a step with no backward.
std::unordered_map<Identity, Source> find_sources(const std::vector<Wrapper>& wrappers,
                                                  const std::vector<at::Tensor>& parameters) {
  std::unordered_map<Identity, Source> sources;
  for (const Wrapper& wrapper : wrappers) {
    wrapper.reducer->with_replica([&](Replica& replica) {
      if (replica.rounds_opened == 0 || replica.process != getpid()) return;
      if (!replica.channel || replica.channel->members().size() == 1) return;
      for (const at::Tensor& parameter : parameters) {
        const ddp::Parameter* tracked = replica.model->find(identity_of(parameter));
        if (tracked == nullptr || !tracked->is_listed()) continue;
        Source& source = sources[identity_of(parameter)];
        if (source.round <= replica.latest_round)
          source = {&wrapper, replica.latest_round, tracked->name};
      }
    });
  }
  return sources;
}

// The narrowest come first.
std::vector<const Wrapper*> in_order(const std::unordered_map<Identity, Source>& sources) {
  std::vector<const Wrapper*> wrappers;
  for (const auto& [identity, source] : sources) {
    if (std::ranges::count(wrappers, source.wrapper) == 0) wrappers.push_back(source.wrapper);
  }
  std::ranges::sort(wrappers, {}, [](const Wrapper* wrapper) {
    const auto size = [](Replica& replica) { return replica.channel->members().size(); };
    return std::pair(wrapper->reducer->with_replica(size), wrapper->reducer->order());
  });
  return wrappers;
}

// Muon's Newton-Schulz iteration multiplies matrices of its shorter side.
void make_custom(optimizer::Tensor& tensor, const Flat& flat, std::size_t group,
                 const Custom& custom) {
  const auto shorter = static_cast<double>(std::ranges::min(flat.weights.sizes()));
  tensor.cost = shorter * (2 * static_cast<double>(tensor.count) + shorter * shorter);
  tensor.custom = [&flat, &custom, group](const Update& job) {
    const auto direction = std::make_shared<at::Tensor>(
        custom(group, flat.gradient, job.terms.factor, flat.array_at(job.first, job.state_type)));
    return std::shared_ptr<void>(direction, direction->mutable_data_ptr());
  };
}

}  // namespace

Stepper::Stepper() : own_({Environment::read().timeout, python_interrupt()}, allocate_on_gpu) {}

std::optional<double> Stepper::step(const std::vector<Wrapper>& wrappers,
                                    const std::vector<at::Tensor>& parameters,
                                    std::span<Item> items, Request request) {
  const trace::Range range("brigade::optimizer", torch_profiler);
  const ddp::NoModesGuard no_modes;
  const auto sources = find_sources(wrappers, parameters);
  const auto used = in_order(sources);
  std::vector<std::unique_lock<std::recursive_mutex>> locks;
  std::vector<optimizer::Part> parts{{&own_, {}, false, request.idle}};
  std::uint64_t latest_round = latest_round_;
  for (const Wrapper* wrapper : used) {
    if (wrapper->joining) {
      throw UsageError(
          "brigade.optim does not work under Join: a rank that has joined would not update its "
          "share of the weights. Use torch's optimizer, or give all ranks as many batches.");
    }
    locks.push_back(wrapper->reducer->lock_for_step());
    wrapper->reducer->with_replica([&](Replica& replica) {
      if (!replica.updater) replica.updater = std::make_unique<optimizer::Updater>(replica.channel);
      const bool in_doubt = replica.accumulated_since_round ||
                            replica.latest_round <= latest_round_ || replica.comm_hook;
      parts.push_back({replica.updater.get(), {}, in_doubt, request.idle});
      latest_round = std::max(latest_round, replica.latest_round);
    });
  }

  std::vector<Flat> flats;
  std::vector<std::vector<std::size_t>> members(parts.size());  // indices of items
  for (const Item& item : items) {
    const auto source = sources.find(identity_of(item.parameter));
    const bool own = source == sources.end();
    const auto part = own ? 0 : std::ranges::find(used, source->second.wrapper) - used.begin() + 1;
    members[part].push_back(flats.size());
    flats.emplace_back(
        own ? "parameter " + std::to_string(item.place) + " of group " + std::to_string(item.group)
            : source->second.name,
        item.parameter);
  }
  mark_overlaps(flats);
  for (std::size_t part = 0; part < parts.size(); ++part) {
    // Ranks may list their parameters in any order. Those that overlap are updated as listed.
    std::ranges::stable_sort(members[part], {}, [&](std::size_t i) {
      return flats[i].overlaps ? std::string_view() : std::string_view(flats[i].name);
    });
    for (const std::size_t i : members[part]) {
      optimizer::Tensor& tensor = parts[part].tensors.emplace_back(flats[i].describe());
      tensor.settings = &request.groups.at(items[i].group);
      tensor.master_weights = request.master_weights;
      tensor.state = items[i].state;
      tensor.doubts_weights = tensor.state && tensor.state->weights_version !=
                                                  internals::version_of(flats[i].parameter);
      if (request.custom) make_custom(tensor, flats[i], items[i].group, request.custom);
    }
  }

  request.options.threads = at::get_num_threads();
  request.options.stream = ddp::current_stream;
  std::optional<double> norm;
  std::exception_ptr error;
  try {
    norm = optimizer::step(parts, request.options);
    latest_round_ = latest_round;
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  for (std::size_t part = 0; part < parts.size(); ++part) {
    for (std::size_t at = 0; at < members[part].size(); ++at) {
      const optimizer::Tensor& tensor = parts[part].tensors[at];
      Item& item = items[members[part][at]];
      if (!tensor.stepped) continue;
      flats[members[part][at]].finish();
      item.stepped = true;
      item.state = tensor.state;
      item.state->weights_version = internals::version_of(item.parameter);
      if (!request.options.figures_eps || !tensor.is_adam()) continue;
      item.figures = tensor.figures;
      if (part > 0) item.ranks = parts[part].updater->channel()->members().global_ranks;
    }
  }
  if (error) std::rethrow_exception(error);
  return norm;
}

}  // namespace brigade::optim
