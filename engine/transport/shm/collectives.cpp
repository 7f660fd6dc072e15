#include "transport/shm/collectives.h"

#include <cstring>
#include <utility>

namespace brigade::shm {
namespace {

std::byte* at(const void* data, std::size_t offset) {
  return static_cast<std::byte*>(const_cast<void*>(data)) + offset;
}

// An allreduce or a reduce-scatter. In each step every rank owns one part, which is a slice of the
// one row or of that rank's row. A rank stages the parts that its peers own, and combines its own
// with what they have staged. In an allreduce it also stages the result, for the peers to take.
class Combining final : public Task {
 public:
  Combining(const Header& header, Slicing slicing, Arrays arrays)
      : Task(header, slicing.steps(), Kind::staged),
        slicing_(slicing),
        arrays_(std::move(arrays)) {}

 private:
  void publish(std::size_t step) override {
    for (int owner = 0; owner < ranks(); ++owner) {
      if (owner == rank()) continue;
      std::memcpy(staged(rank(), step, owner), input(step, owner), bytes(step, owner));
    }
  }

  void combine(std::size_t step) override {
    const Slice own = part(step, rank());
    if (own.size() == 0) return;
    terms_.resize(ranks());
    for (int peer = 0; peer < ranks(); ++peer) terms_[peer] = staged(peer, step, rank());
    terms_[rank()] = input(step, rank());
    const std::array<void*, 2> outputs{at(arrays_.outputs[0], own.begin * width_),
                                       staged(rank(), step, rank())};
    arrays_.kernel.whole(terms_, std::span(outputs).first(scatters_ ? 1 : 2), own.size(), ranks());
  }

  void collect(std::size_t step) override {
    for (int owner = 0; owner < ranks() && !scatters_; ++owner) {
      if (owner == rank()) continue;
      std::memcpy(input(step, owner), staged(owner, step, owner), bytes(step, owner));
    }
  }

  Slice part(std::size_t step, int owner) const {
    return slicing_.slice(step, scatters_ ? 0 : owner);
  }
  std::size_t bytes(std::size_t step, int owner) const { return part(step, owner).size() * width_; }
  std::byte* input(std::size_t step, int owner) const {
    return at(arrays_.inputs[scatters_ ? owner : 0], part(step, owner).begin * width_);
  }
  std::byte* staged(int writer, std::size_t step, int owner) const {
    return stage(writer, step) + owner * slicing_.width() * width_;
  }

  const Slicing slicing_;
  const Arrays arrays_;
  const bool scatters_ = arrays_.pattern == Pattern::reduce_scatter;
  const std::size_t width_ = arrays_.kernel.element_bytes;
  std::vector<const void*> terms_;
};

// An all-gather or a broadcast. Each sender stages its row, and the others copy that out.
class Copying final : public Task {
 public:
  Copying(const Header& header, Slicing slicing, Arrays arrays)
      : Task(header, slicing.steps(), Kind::staged),
        slicing_(slicing),
        arrays_(std::move(arrays)) {}

 private:
  void publish(std::size_t step) override {
    if (!sends(rank())) return;
    const Slice slice = slicing_.chunk(step);
    std::memcpy(stage(rank(), step), at(arrays_.inputs[0], slice.begin), slice.size());
  }

  void combine(std::size_t step) override {
    const Slice slice = slicing_.chunk(step);
    for (int peer = 0; peer < ranks(); ++peer) {
      void* row = arrays_.outputs[gathers_ ? peer : 0];
      if (!sends(peer) || (peer == rank() && row == arrays_.inputs[0])) continue;
      std::memcpy(at(row, slice.begin), stage(peer, step), slice.size());
    }
  }

  bool sends(int peer) const { return gathers_ || peer == arrays_.root; }

  const Slicing slicing_;
  const Arrays arrays_;
  const bool gathers_ = arrays_.pattern == Pattern::all_gather;
};

class Barrier final : public Task {
 public:
  explicit Barrier(const Header& header) : Task(header, 1, Kind::parallel) {}
};

}  // namespace

std::shared_ptr<Task> make_task(const Pipeline& pipeline, const Header& header, Arrays arrays) {
  if (arrays.count == 0) return std::make_shared<Barrier>(header);
  arrays.owner = nullptr;  // or the helper might be the thread that frees it, under its lock
  const std::size_t stage = pipeline.stage_bytes();
  if (arrays.pattern == Pattern::all_gather || arrays.pattern == Pattern::broadcast) {
    const Slicing slicing(arrays.count, 1, 1, stage);
    return std::make_shared<Copying>(header, slicing, std::move(arrays));
  }
  const int ranks = pipeline.members().size();
  const int slices = arrays.pattern == Pattern::allreduce ? ranks : 1;  // of one row, in a stage
  const Slicing slicing(arrays.count, arrays.kernel.element_bytes, slices, stage / ranks * slices);
  return std::make_shared<Combining>(header, slicing, std::move(arrays));
}

}  // namespace brigade::shm
