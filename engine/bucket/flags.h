// What the ranks tell each other as a round closes. Each sets bits in its own copy, and one bitwise
// OR gives all of them the same answers. A plain value, for one thread at a time.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "bucket/tensor_index.h"

namespace brigade {

// About one tensor.
enum class GradFlag : std::uint8_t {
  used = 1,       // it has a dense gradient
  late = 2,       // part of that came after the tensor was ready
  sparse = 4,     // it has a sparse gradient, which the caller must reduce
  unplanned = 8,  // it needs a slot that the plan does not give it
};

// About the round as a whole. The PyTorch wrapper sets these.
enum class RoundFlag : std::uint8_t {
  model_changed = 1,        // the plan no longer fits the parameters
  new_parameters = 2,       // some have yet to take rank 0's values
  unfrozen_parameters = 4,  // some have become trainable, and the ranks must compare them
  buffers_differ = 8,       // a forward could not take the source's
  no_gradient = 16,         // a backward has reached no trainable parameter
  no_step = 32,             // for that reason, or because the round only adopts a changed model
  training_step = 64,       // with `no_step` too, the ranks are out of step.
  other_collectives = 128,  // backward communicates by other means too
};

class Flags {
 public:
  Flags(std::shared_ptr<const TensorIndex> index, int ranks, std::size_t extra_bytes = 0)
      : index_(std::move(index)),
        ranks_(ranks),
        extra_bytes_(extra_bytes),
        bytes_(tensors() + 1 + (ranks + 7) / 8 + extra_bytes + Channel::digest_bytes) {}

  void set(std::size_t tensor, GradFlag flag) { bytes_[index_->sorted_place(tensor)] |= bit(flag); }
  void set(RoundFlag flag) { bytes_[tensors()] |= bit(flag); }
  void set_failed(int rank) { bytes_[tensors() + 1 + rank / 8] |= 1U << rank % 8; }

  bool has(std::size_t tensor, GradFlag flag) const {
    return (bytes_[index_->sorted_place(tensor)] & bit(flag)) != 0;
  }
  bool has(RoundFlag flag) const { return (bytes_[tensors()] & bit(flag)) != 0; }
  bool any_tensor_has(GradFlag flag) const {
    return std::any_of(&bytes_[0], &bytes_[tensors()], [&](auto one) { return one & bit(flag); });
  }
  // Whether that rank has abandoned the round, whether any has, and which have.
  bool has_failed(int rank) const {
    return (bytes_[tensors() + 1 + rank / 8] >> rank % 8 & 1U) != 0;
  }
  bool any_failed() const { return !failed_ranks().empty(); }
  std::vector<int> failed_ranks() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (has_failed(rank)) ranks.push_back(rank);
    }
    return ranks;
  }
  // Whether the round was a training step on every rank, and none has abandoned it.
  bool is_joint_step() const { return !has(RoundFlag::no_step) && !any_failed(); }

  // What travels: a byte for each tensor, one for the round, a bit for each rank, the bytes that
  // the round's caller has asked for, and the digest.
  std::span<std::uint8_t> bytes() { return bytes_; }
  std::span<std::uint8_t> extra() {
    return bytes().last(extra_bytes_ + Channel::digest_bytes).first(extra_bytes_);
  }
  Channel::Digest op_digest() { return bytes().last<Channel::digest_bytes>(); }

 private:
  static std::uint8_t bit(auto flag) { return static_cast<std::uint8_t>(flag); }
  std::size_t tensors() const { return index_->names.size(); }

  std::shared_ptr<const TensorIndex> index_;
  int ranks_;
  std::size_t extra_bytes_;
  std::vector<std::uint8_t> bytes_;
};

}  // namespace brigade
