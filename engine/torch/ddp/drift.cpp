#include "torch/ddp/drift.h"

#include <brigade/error.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

namespace brigade::ddp {
namespace {

constexpr std::size_t sampled_elements = 32;  // of a parameter, in a row
constexpr std::size_t sample_room = sampled_elements * sizeof(double);
// A sample on a GPU takes a launch, and some rounds to arrive.
constexpr std::uint64_t rounds_per_gpu_sample = 8;

bool can_sample(const Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  return parameter.is_averaged() && tensor.requires_grad() && is_plain(tensor) &&
         tensor.is_non_overlapping_and_dense() && tensor.numel() > 0 &&
         number_type(tensor.scalar_type()) && tensor.device() == parameter.device &&
         tensor.storage().nbytes() >= tensor.nbytes();
}

// The largest party is taken to be right, and among equals the one with the lowest rank.
std::string describe_odd_ranks(Channel& channel, std::uint64_t mine) {
  const Membership& members = channel.members();
  const auto all = channel.all_gather(cat(mine));
  std::map<std::string, int> votes;
  for (const auto& sum : all) ++votes[sum];
  const auto usual = *std::ranges::max_element(all, {}, [&](auto sum) { return votes[sum]; });
  std::vector<int> odd;
  std::vector<int> others;
  for (int rank = 0; rank < members.size(); ++rank) {
    (all[rank] == usual ? others : odd).push_back(rank);
  }
  return cat("on ", members.describe(odd), " differs from that on ", members.describe(others));
}

void compare_whole(Channel& channel, const Model& model, std::uint64_t step) {
  std::vector<NamedTensor> parameters;
  for (const Parameter* one : model.listed()) parameters.push_back({one->name, one->tensor});
  parameters = unwrapped(std::move(parameters));
  std::vector<std::uint64_t> words;  // a bit that differs between ranks ends up set in both
  for (const NamedTensor& parameter : parameters) {
    const std::uint64_t sum = checksum_of(parameter.tensor);
    words.insert(words.end(), {sum, ~sum});
  }
  channel.allreduce_or<std::uint64_t>(words);

  std::vector<const NamedTensor*> drifted;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if ((words[2 * i] & words[2 * i + 1]) != 0) drifted.push_back(&parameters[i]);
  }
  if (drifted.empty()) return;
  throw MismatchError(
      cat("the replicas have drifted apart by step ", step, ": ", drifted.front()->name, " ",
          describe_odd_ranks(channel, checksum_of(drifted.front()->tensor)), " (", drifted.size(),
          " of ", parameters.size(), " parameters differ). Look for what some ranks do alone: a ",
          "skipped optimizer step, another learning rate, or an edit to weights or gradients."));
}

}  // namespace

void DriftCheck::on_connect(Replica& replica) {
  sample_number_.reset();
  arrival_.reset();
  from_gpus_.clear();
  if (replica.channel->members().size() == 1) return;
  for (const Bucket& bucket : replica.buckets()) {
    const DeviceId id = bucket.plan().device;
    if (id.kind == DeviceId::Kind::host || from_gpus_.contains(id)) continue;
    from_gpus_[id] =
        bucket.device().allocate_statistics(most_sampled * sample_room / sizeof(Statistics) + 1);
  }
}

// One launch gathers values of one type on one GPU. So where a model has several of either, a
// sample leaves out those parameters that are not like its first on a GPU.
void DriftCheck::take_sample(Model& model, Channel& channel, std::uint64_t number) {
  const std::span<Parameter* const> all = model.listed();
  const std::size_t count = std::min(all.size(), most_sampled);
  const std::uint64_t random = digest(cat(number));
  names_.assign(count, {});
  values_.assign(count, {});
  on_host_.resize(count * sample_room);
  arrival_.reset();
  Device* gpu = nullptr;
  PackJob job;
  for (std::size_t i = 0; i < count; ++i) {
    const Parameter& parameter = *all[(number * most_sampled + (random + i) % count) % all.size()];
    if (!can_sample(parameter)) continue;
    const DType type = *number_type(parameter.tensor.scalar_type());
    const std::size_t width = size_of(type);
    const std::size_t elements = parameter.tensor.nbytes() / width;
    const std::size_t first = random % ((elements - 1) / sampled_elements + 1) * sampled_elements;
    const std::size_t some = std::min(sampled_elements, elements - first);
    const auto* source =
        static_cast<const char*>(parameter.tensor.const_data_ptr()) + first * width;
    names_[i] = parameter.name;
    if (parameter.device.is_cpu()) {
      std::memcpy(&on_host_[i * sample_room], source, some * width);
      values_[i] = {&on_host_[i * sample_room], some * width};
      continue;
    }
    if (!from_gpus_.contains(parameter.entry.device)) continue;
    if (gpu == nullptr) {
      gpu = &channel.transport(parameter.entry.device).device();
      job = {{}, type, from_gpus_[gpu->id()].get(), type};
    }
    if (parameter.entry.device != gpu->id() || type != job.source_type) continue;
    job.spans.push_back({source, job.count, some});
    values_[i] = {static_cast<const char*>(job.buffer) + job.count * width, some * width};
    job.count += sampled_elements;
  }
  if (gpu == nullptr) return;
  gpu->pack(current_stream(gpu->id()), std::move(job));
  arrival_ = gpu->record(current_stream(gpu->id()));
}

void DriftCheck::on_flush(const Close& close) {
  Channel& channel = *close.replica.channel;
  if (warned_ || close.cause != Cause::backward || channel.members().size() == 1) return;
  const std::uint64_t round = close.replica.rounds_opened;
  const auto has_arrived = [&] { return !arrival_ || arrival_->done(); };
  // The second round is the first that can show what a step has done.
  const std::uint64_t number =
      channel.has_gpus() ? (round + rounds_per_gpu_sample - 2) / rounds_per_gpu_sample : round;
  // Ranks whose samples are of different rounds must not compare them.
  const bool is_due = !channel.has_gpus() || round % rounds_per_gpu_sample == 2;
  if (is_due && has_arrived()) {
    take_sample(*close.replica.model, channel, number);
    sample_number_ = number;
  }
  if (sample_number_ != number || !has_arrived()) return;
  Checksums words{};
  for (std::size_t i = 0; i < values_.size(); ++i) {
    if (values_[i].empty()) continue;
    const std::uint64_t hash = digest(values_[i]);
    const auto sum = static_cast<std::uint16_t>(hash ^ hash >> 16 ^ hash >> 32 ^ hash >> 48);
    words[i] = {sum, static_cast<std::uint16_t>(~sum)};
  }
  std::memcpy(close.bytes.data(), words.data(), sizeof words);
  has_sent_ = true;
}

// Samples cannot be compared if a rank has failed, or has changed its model.
void DriftCheck::on_flags(const Close& close) {
  const Flags& flags = close.flags;
  const bool comparable = flags.is_joint_step() && !flags.has(RoundFlag::model_changed) &&
                          !flags.has(RoundFlag::unfrozen_parameters) &&
                          !flags.has(RoundFlag::new_parameters);
  if (!comparable) sample_number_.reset();
  if (!std::exchange(has_sent_, false) || !comparable) return;
  const Log& log = close.replica.channel->members().log;
  Checksums words{};
  std::memcpy(words.data(), close.bytes.data(), sizeof words);
  for (std::size_t i = 0; i < values_.size() && !warned_; ++i) {
    if (values_[i].empty() || (words[i][0] & words[i][1]) == 0) continue;
    warned_ = true;
    log.warning("the replicas have drifted apart: ", names_[i], " differs between ranks. Unless ",
                "that is meant, look for what some ranks do alone, or for an optimizer that steps ",
                "inside backward, where gradients are not yet averaged. check_replicas_every=N ",
                "makes this an error that names the rank.");
  }
}

void DriftCheck::on_step(const Close& close) {
  const Replica& replica = close.replica;
  if (whole_every == 0 || replica.rounds_completed % whole_every != 0) return;
  std::array<std::uint8_t, 1> joined{static_cast<std::uint8_t>(close.cause == Cause::join)};
  if (replica.join) replica.channel->allreduce_or<std::uint8_t>(joined);
  if (joined[0] == 0) compare_whole(*replica.channel, *replica.model, replica.rounds_completed);
}

}  // namespace brigade::ddp
