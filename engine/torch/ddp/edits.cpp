#include "torch/ddp/edits.h"

namespace brigade::ddp {
namespace {

// Of the bits, so that a NaN equals itself. It stays on the weight's device.
at::Tensor sum_of_bits(const at::Tensor& weight) {
  if (!weight.requires_grad() || !is_plain(weight)) return {};
  const auto word = weight.itemsize() % 4 == 0 ? at::kInt : at::kShort;
  return weight.tensor_data().resolve_conj().contiguous().view(-1).view(word).sum(word);
}

}  // namespace

// An edit through `.data` leaves the version as it was, and only the values show it. Reading those
// takes time, so it is done ever more rarely: in the first such round, the fourth, the sixteenth...
EditCheck::Weights EditCheck::remember(std::span<const Parameter> parameters) {
  if (warned_) return {};
  Weights weights;
  const bool reads_values = ++rounds_ == next_checksums_;
  if (reads_values) next_checksums_ *= 4;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& weight = parameter.tensor;
    weights.push_back(
        {internals::version_of(weight), reads_values ? sum_of_bits(weight) : at::Tensor()});
  }
  return weights;
}

void EditCheck::check(std::span<const Grad> grads, Weights& before) {
  for (std::size_t i = 0; i < grads.size() && !warned_; ++i) {
    const Parameter& parameter = grads[i].parameter;
    if (grads[i].was_dropped()) {
      warn("drops the gradient of ", parameter);
    } else if (grads[i].was_edited()) {
      warn("changes the finished gradient of ", parameter);
    } else if (i < before.size() && before[i].version != internals::version_of(parameter.tensor)) {
      warn("changes the weight ", parameter);
    } else if (i < before.size() && before[i].checksum.defined()) {
      before[i].later_checksum = sum_of_bits(parameter.tensor);
    }
  }
}

void EditCheck::check_values(std::span<const Grad> grads, const Weights& weights) {
  for (std::size_t i = 0; i < weights.size() && !warned_; ++i) {
    const at::Tensor& later = weights[i].later_checksum;
    if (later.defined() && !later.equal(weights[i].checksum))
      warn("changes the weight ", grads[i].parameter);
  }
}

void EditCheck::warn(const char* edit, const Parameter& parameter) {
  warned_ = true;
  log_.warning("the script ", edit, parameter.name, " inside backward, where gradients are not ",
               "yet averaged. If it updates weights from them there, the replicas drift apart. Do ",
               "it after backward; check_replicas_every=N tells whether they have drifted.");
}

}  // namespace brigade::ddp
