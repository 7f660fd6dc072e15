#include "optimizer/agreement.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iomanip>
#include <map>
#include <set>

#include "bucket/tensor_index.h"

namespace brigade::optimizer {
namespace {

// At each step, so many elements of each tensor's weights and gradient are compared, or up to twice
// as many. They are evenly spread, and other ones every time.
constexpr std::size_t sampled = 32;

struct Checksums {
  std::uint64_t state = 0;  // 0 if it is in place, and 1 if there is none
  std::uint64_t gradient = 0;
  std::uint64_t weights = 0;
};

// What each rank tells all others.
struct Report {
  std::uint64_t digest = 0;
  std::uint64_t placed = 0;  // a digest of which shares take part
  std::uint64_t held = 0;    // and one of all the optimizer's shares
  double squares = 0;
  double earlier_squares = 0;
  std::int32_t threads = 0;
  std::int32_t has_forked = 0;
};

Sample sample_of(const void* data, DType type, std::size_t count, bool whole, std::uint64_t turn) {
  const std::size_t stride = whole ? 1 : std::max<std::size_t>(count / sampled, 1);
  const std::size_t first = mix(0, turn) % stride;
  return {data, type, (count - first + stride - 1) / stride, first, stride};
}

// All of a tensor is compared when it is first shared, and whenever the caller doubts it.
std::vector<Checksums> take_checksums(const Part& part, bool in_full, const StepOptions& options) {
  const std::uint64_t turn = part.updater->next_turn();
  std::vector<Checksums> sums(part.tensors.size());
  std::map<DeviceId, std::pair<std::vector<Sample>, std::vector<std::uint64_t*>>> wanted;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const Tensor& tensor = part.tensors[i];
    const bool fresh = !part.updater->has_placed(tensor);
    if (fresh)
      sums[i].state = tensor.state ? static_cast<WholeState&>(*tensor.state).checksum() : 1;
    auto& [samples, results] = wanted[tensor.device];
    const bool whole_gradient = in_full || fresh || part.in_doubt || tensor.doubts_gradient;
    const bool whole_weights =
        in_full || fresh || tensor.doubts_weights || !tensor.sends_direction();
    samples.push_back(
        sample_of(tensor.gradient, tensor.gradient_type, tensor.count, whole_gradient, turn));
    samples.push_back(sample_of(tensor.weights, tensor.type, tensor.count, whole_weights, turn));
    results.insert(results.end(), {&sums[i].gradient, &sums[i].weights});
  }
  for (const auto& [device, lists] : wanted) {
    const auto found = part.updater->worker(device).checksums(lists.first, options);
    for (std::size_t i = 0; i < found.size(); ++i) *lists.second[i] = found[i];
  }
  return sums;
}

// Starts to measure this rank's slice of each gradient. These slices are the whole group's, not a
// host's, so every rank adds up the same parts and clips alike to the last bit.
void measure_gradients(const Part& part, monitor::Survey& survey, const StepOptions& options) {
  std::map<DeviceId, std::vector<monitor::Survey::Values>> wanted;
  for (const Tensor& tensor : part.tensors) {
    const Slice slice =
        Slicing(tensor.count, 1, part.updater->ranks(), SIZE_MAX).slice(0, part.updater->rank());
    const auto* values = static_cast<const std::byte*>(tensor.gradient);
    wanted[tensor.device].push_back({0, values + slice.begin * size_of(tensor.gradient_type),
                                     tensor.gradient_type, slice.size()});
  }
  for (const auto& [device, values] : wanted) {
    survey.add(values, 1, part.updater->worker(device).where(options));
  }
}

double squares_of(const Statistics& found) {
  return found.nans > 0 ? NAN : found.infs > 0 ? INFINITY : found.sum_of_squares;
}

double steps_of(const Tensor& tensor) { return tensor.state ? tensor.state->steps : 0; }

std::string exactly(double value) { return cat(std::setprecision(17), value); }

Facts facts_of(const StepOptions& options) {
  return {{"max_grad_norm", options.max_grad_norm ? exactly(*options.max_grad_norm) : "none"},
          {"the loss scale", exactly(options.loss_scale)},
          {"an overflow", options.skip ? "found" : "not found"}};
}

// It covers all that explain() does.
std::uint64_t digest_of(const Part& part, std::span<const Checksums> sums,
                        const StepOptions& options) {
  std::uint64_t sum = 0;
  for (const auto& [name, fact] : facts_of(options)) sum = mix(sum, digest(fact));
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const Tensor& tensor = part.tensors[i];
    const std::array<std::uint64_t, 11> words{digest(tensor.name),
                                              digest(tensor.settings->text),
                                              tensor.form().has.to_ulong(),
                                              tensor.count,
                                              static_cast<std::uint64_t>(tensor.type),
                                              tensor.layout,
                                              tensor.overlaps,
                                              std::bit_cast<std::uint64_t>(steps_of(tensor)),
                                              sums[i].state,
                                              sums[i].gradient,
                                              sums[i].weights};
    for (const std::uint64_t word : words) sum = mix(sum, word);
  }
  return sum;
}

// Collective. Causes come before their effects.
[[noreturn]] void explain(const Part& part, std::span<const Checksums> sums,
                          const StepOptions& options) {
  Channel& channel = *part.updater->channel();
  const auto verify = [&](const char* what, const auto& fact, const char* advice) {
    Facts facts;
    for (std::size_t i = 0; i < sums.size(); ++i) {
      facts[cat(what, " ", part.tensors[i].name)] = fact(part.tensors[i], sums[i]);
    }
    verify_facts(channel, facts, advice);
  };
  const auto show = [](std::uint64_t sum) { return cat("checksum ", std::hex, sum); };
  verify_facts(channel, facts_of(options), "Every rank must scale and clip alike.");
  verify(
      "a gradient for",
      [&](const Tensor& tensor, const Checksums&) {
        return cat(tensor.count, " x ", name_of(tensor.type), tensor.overlaps ? ", aliased" : "",
                   ", strides with ", show(tensor.layout));
      },
      "Give every rank's optimizer the same parameters, and clear or drop gradients on all alike.");
  verify(
      "the update of",
      [](const Tensor& tensor, const Checksums&) {
        return cat(tensor.settings->text, tensor.form().has[master] ? ", master weights" : "");
      },
      "Give every rank the same hyperparameters, and step schedulers on all alike.");
  verify(
      "the optimizer's state for",
      [&](const Tensor& tensor, const Checksums& sum) {
        return cat("at step ", exactly(steps_of(tensor)), sum.state == 1 ? ", empty" : "",
                   sum.state > 1 ? ", loaded or edited, with " + show(sum.state) : "");
      },
      "Load or edit the state on every rank alike.");
  verify(
      "the value of", [&](const Tensor&, const Checksums& sum) { return show(sum.weights); },
      "Load or edit weights on every rank alike, or use torch's optimizer.");
  verify(
      "the gradient of", [&](const Tensor&, const Checksums& sum) { return show(sum.gradient); },
      "The optimizer needs gradients that were averaged, and since then edited on every rank alike "
      "or not at all. For steps that differ by rank, use torch's optimizer.");
  throw MismatchError("the ranks' optimizers list their tensors in different orders.");
}

std::vector<Report> exchange(Channel& channel, const Report& mine) {
  std::vector<Report> all(channel.members().size(), mine);
  channel.run({OpKind::optimizer_step, sizeof mine},
              Arrays::all_gather(all.data(), sizeof mine, channel.members()));
  return all;
}

bool are_alike(std::span<const Report> reports, std::uint64_t Report::*field) {
  return std::ranges::count(reports, reports.front().*field, field) == std::ssize(reports);
}

std::vector<Share*> shares_of(const Part& part, bool with_idle) {
  std::vector<std::shared_ptr<State>> states;
  if (with_idle) states.assign(part.idle.begin(), part.idle.end());
  for (const Tensor& tensor : part.tensors) states.push_back(tensor.state);
  return part.updater->shares_among(states);
}

std::uint64_t digest_of(std::span<Share* const> shares) {
  std::uint64_t sum = 0;
  for (const Share* share : shares) sum = mix(sum, share->serial);
  return sum;
}

// An arena lasts as long as any state in it, so those that were replaced or deleted leave gaps.
bool waste_memory(std::span<Share* const> shares) {
  std::set<const Arena*> arenas;
  std::size_t used = 0;
  std::size_t placed = 0;
  for (const Share* share : shares) {
    used += share->form.all_bytes();
    if (arenas.insert(&share->arena()).second) placed += share->arena().placed_bytes;
  }
  return placed > used + used / 4;
}

}  // namespace

Agreement agree(Part& part, double earlier_squares, const StepOptions& options) {
  monitor::Survey survey(1, 0);
  if (options.max_grad_norm) measure_gradients(part, survey, options);
  auto held = shares_of(part, true);
  if (part.updater->ranks() == 1) {
    if (!waste_memory(held)) held.clear();
    return {squares_of(survey.take_values()[0]), earlier_squares, options.threads, held};
  }

  auto sums = take_checksums(part, false, options);
  Report mine{digest_of(part, sums, options),
              0,
              digest_of(held),
              squares_of(survey.take_values()[0]),
              earlier_squares,
              options.threads};
  for (const Tensor& tensor : part.tensors) {
    const bool placed = part.updater->has_placed(tensor);
    mine.placed = mix(mine.placed, placed ? tensor.share().serial : 0);
    if (placed && tensor.share().arena().is_inherited()) mine.has_forked = 1;
  }
  const auto reports = exchange(*part.updater->channel(), mine);

  // Some rank has doubts that the others lack, or has loaded a state alone. The values decide.
  const bool placed_alike = are_alike(reports, &Report::placed);
  if (!placed_alike || !are_alike(reports, &Report::digest)) {
    for (Tensor& tensor : part.tensors) {
      if (placed_alike || !part.updater->has_placed(tensor)) continue;
      tensor.state = WholeState::copy_of(*tensor.state);
    }
    sums = take_checksums(part, true, options);
    mine.digest = digest_of(part, sums, options);
    if (!are_alike(exchange(*part.updater->channel(), mine), &Report::digest)) {
      explain(part, sums, options);
    }
  }

  Agreement agreed;
  bool has_forked = false;
  for (const Report& report : reports) {
    agreed.squares += report.squares;
    agreed.earlier_squares += report.earlier_squares;
    agreed.threads = std::max(agreed.threads, report.threads);
    has_forked |= report.has_forked != 0;
  }
  if (!placed_alike) return agreed;  // all that takes part gets a new place
  if (are_alike(reports, &Report::held)) {
    if (has_forked || waste_memory(held)) agreed.moving = held;
  } else if (has_forked) {
    agreed.moving = shares_of(part, false);
  }
  return agreed;
}

}  // namespace brigade::optimizer
