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

void EditCheck::check(std::span<const Grad> grads, const Weights& before) {
  for (std::size_t i = 0; i < grads.size() && !warned_; ++i) {
    const Parameter& parameter = grads[i].parameter;
    const char* edit = nullptr;
    if (grads[i].was_dropped()) {
      edit = "drops the gradient of ";
    } else if (grads[i].was_edited()) {
      edit = "changes the finished gradient of ";
    } else if (i < before.size()) {
      const auto& [version, checksum] = before[i];
      const at::Tensor now = checksum.defined() ? sum_of_bits(parameter.tensor) : checksum;
      if (version != internals::version_of(parameter.tensor) ||
          (now.defined() && !now.equal(checksum))) {
        edit = "changes the weight ";
      }
    }
    if (edit == nullptr) continue;
    warned_ = true;
    log_.warning(
        "the script ", edit, parameter.name, " inside backward, where gradients are not ",
        "yet averaged. If it updates weights from them there, the replicas drift apart. Do ",
        "it after backward; check_replicas_every=N tells whether they have drifted.");
  }
}

}  // namespace brigade::ddp
