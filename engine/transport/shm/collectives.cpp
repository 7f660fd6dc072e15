#include "transport/shm/collectives.h"

#include <cstring>
#include <utility>

#include "transport/slicing.h"

namespace brigade::shm {
namespace {

// Unlike memcpy, it takes null for no bytes, and the same array twice.
void copy_bytes(void* destination, const void* source, std::size_t bytes) {
  if (bytes > 0 && destination != source) std::memcpy(destination, source, bytes);
}

std::byte* at(void* data, std::size_t offset) { return static_cast<std::byte*>(data) + offset; }
const std::byte* at(const void* data, std::size_t offset) {
  return static_cast<const std::byte*>(data) + offset;
}

Slicing slicing_for(const Pipeline& pipeline, std::size_t count, std::size_t element_bytes,
                    int slices) {
  return {count, element_bytes, slices, pipeline.stage_bytes()};
}

// Each rank stages the slices that its peers own. The owner combines them with its own, into its
// data and its stage, from where the peers take the result.
class Allreduce final : public Task {
 public:
  Allreduce(Header header, Slicing slicing, void* data, Arithmetic arithmetic)
      : Task(header, slicing.steps(), Kind::staged),
        slicing_(slicing),
        data_(data),
        width_(arithmetic.element_bytes),
        combine_(std::move(arithmetic.combine)) {}

 private:
  void publish(std::size_t step) override {
    for (int owner = 0; owner < ranks(); ++owner) {
      if (owner != rank())
        copy_bytes(staged(rank(), step, owner), own(step, owner), bytes(step, owner));
    }
  }

  void combine(std::size_t step) override {
    if (bytes(step, rank()) == 0) return;
    inputs_.resize(ranks());
    for (int peer = 0; peer < ranks(); ++peer) inputs_[peer] = staged(peer, step, rank());
    inputs_[rank()] = own(step, rank());
    const std::array<void*, 2> outputs{own(step, rank()), staged(rank(), step, rank())};
    combine_(inputs_, outputs, slicing_.slice(step, rank()).size());
  }

  void collect(std::size_t step) override {
    for (int owner = 0; owner < ranks(); ++owner) {
      if (owner != rank())
        copy_bytes(own(step, owner), staged(owner, step, owner), bytes(step, owner));
    }
  }

  std::size_t bytes(std::size_t step, int owner) const {
    return slicing_.slice(step, owner).size() * width_;
  }
  std::byte* own(std::size_t step, int owner) const {
    return at(data_, slicing_.slice(step, owner).begin * width_);
  }
  std::byte* staged(int writer, std::size_t step, int owner) const {
    return stage(writer, step) +
           (slicing_.slice(step, owner).begin - slicing_.chunk(step).begin) * width_;
  }

  Slicing slicing_;
  void* data_;
  std::size_t width_;
  decltype(Arithmetic::combine) combine_;
  std::vector<const void*> inputs_;
};

// A stage is divided among the owners, and a step moves the same slice of each input.
class ReduceScatter final : public Task {
 public:
  ReduceScatter(Slicing slicing, std::size_t share, std::vector<const void*> inputs, void* output,
                std::size_t count, Arithmetic arithmetic)
      : Task({OpKind::reduce_scatter, count, arithmetic.name}, slicing.steps(), Kind::staged),
        slicing_(slicing),
        share_(share),
        inputs_(std::move(inputs)),
        output_(output),
        width_(arithmetic.element_bytes),
        combine_(std::move(arithmetic.combine)) {}

 private:
  void publish(std::size_t step) override {
    const Slice slice = slicing_.chunk(step);
    for (int owner = 0; owner < ranks(); ++owner) {
      if (owner == rank()) continue;
      copy_bytes(stage(rank(), step) + owner * share_, at(inputs_[owner], slice.begin * width_),
                 slice.size() * width_);
    }
  }

  void combine(std::size_t step) override {
    const Slice slice = slicing_.chunk(step);
    if (slice.size() == 0) return;
    parts_.resize(ranks());
    for (int peer = 0; peer < ranks(); ++peer) parts_[peer] = stage(peer, step) + rank() * share_;
    parts_[rank()] = at(inputs_[rank()], slice.begin * width_);
    void* const output = at(output_, slice.begin * width_);
    combine_(parts_, {&output, 1}, slice.size());
  }

  Slicing slicing_;
  std::size_t share_;
  std::vector<const void*> inputs_;
  void* output_;
  std::size_t width_;
  decltype(Arithmetic::combine) combine_;
  std::vector<const void*> parts_;
};

// Every rank with an input stages it, and every rank copies out those that it has an output for.
// That is an allgather, or with one input a broadcast.
class Spread final : public Task {
 public:
  Spread(Header header, Slicing slicing, const void* input, std::vector<void*> outputs)
      : Task(header, slicing.steps(), Kind::staged),
        slicing_(slicing),
        input_(input),
        outputs_(std::move(outputs)) {}

 private:
  void publish(std::size_t step) override {
    const Slice slice = slicing_.chunk(step);
    if (input_ != nullptr) copy_bytes(stage(rank(), step), at(input_, slice.begin), slice.size());
  }

  void combine(std::size_t step) override {
    const Slice slice = slicing_.chunk(step);
    for (int peer = 0; peer < ranks(); ++peer) {
      if (outputs_[peer] == nullptr || (peer == rank() && outputs_[peer] == input_)) continue;
      copy_bytes(at(outputs_[peer], slice.begin), stage(peer, step), slice.size());
    }
  }

  Slicing slicing_;
  const void* input_;
  std::vector<void*> outputs_;
};

class Barrier final : public Task {
 public:
  explicit Barrier(const Header& header) : Task(header, 1, Kind::parallel) {}
};

void bitwise_or(std::span<const void* const> inputs, std::span<void* const> outputs,
                std::size_t count) {
  // The last output is the stage, which is no input.
  auto* result = static_cast<std::uint8_t*>(outputs.back());
  std::memset(result, 0, count);
  for (const void* input : inputs) {
    const auto* flags = static_cast<const std::uint8_t*>(input);
    for (std::size_t i = 0; i < count; ++i) result[i] |= flags[i];
  }
  copy_bytes(outputs.front(), result, count);
}

}  // namespace

std::shared_ptr<Task> allreduce(Pipeline& pipeline, void* data, std::size_t count,
                                Arithmetic arithmetic) {
  const Header header(OpKind::allreduce, count, arithmetic.name);
  const auto slicing =
      slicing_for(pipeline, count, arithmetic.element_bytes, pipeline.members().size());
  return std::make_shared<Allreduce>(header, slicing, data, std::move(arithmetic));
}

std::shared_ptr<Task> reduce_scatter(Pipeline& pipeline, std::vector<const void*> inputs,
                                     void* output, std::size_t count, Arithmetic arithmetic) {
  const std::size_t share = pipeline.stage_bytes() / pipeline.members().size() / 64 * 64;
  const Slicing slicing(count, arithmetic.element_bytes, 1, share);
  return std::make_shared<ReduceScatter>(slicing, share, std::move(inputs), output, count,
                                         std::move(arithmetic));
}

std::shared_ptr<Task> allgather(Pipeline& pipeline, const void* input, std::vector<void*> outputs,
                                std::size_t bytes, std::string_view type) {
  return std::make_shared<Spread>(Header(OpKind::allgather, bytes, cat("bytes of ", type)),
                                  slicing_for(pipeline, bytes, 1, 1), input, std::move(outputs));
}

std::shared_ptr<Task> allgather_blocks(Pipeline& pipeline, void* blocks, std::size_t bytes,
                                       std::span<const int> indices, OpKind purpose) {
  std::vector<void*> outputs;
  for (const int index : indices) outputs.push_back(at(blocks, index * bytes));
  return std::make_shared<Spread>(Header(purpose, bytes, "bytes of state"),
                                  slicing_for(pipeline, bytes, 1, 1),
                                  outputs[pipeline.members().rank], outputs);
}

std::shared_ptr<Task> broadcast(Pipeline& pipeline, void* data, std::size_t bytes, int root,
                                std::string_view type) {
  const Membership& members = pipeline.members();
  std::vector<void*> outputs(members.size());
  outputs.at(root) = data;
  const Header header(OpKind::broadcast, bytes,
                      cat("bytes from ", members.global_ranks[root], ", ", type));
  return std::make_shared<Spread>(header, slicing_for(pipeline, bytes, 1, 1),
                                  members.rank == root ? data : nullptr, std::move(outputs));
}

std::shared_ptr<Task> barrier(const Header& header) { return std::make_shared<Barrier>(header); }

std::shared_ptr<Task> allreduce_or(Pipeline& pipeline, std::span<std::uint8_t> flags) {
  return std::make_shared<Allreduce>(
      Header(OpKind::allreduce_or, flags.size()),
      slicing_for(pipeline, flags.size(), 1, pipeline.members().size()), flags.data(),
      Arithmetic{{}, 1, bitwise_or});
}

}  // namespace brigade::shm
