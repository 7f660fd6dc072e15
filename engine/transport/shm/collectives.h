// Collectives on ordinary memory, staged through a ring of shared buffers.
//
// Making a task cannot fail. The pipeline's threads run it, and a wait for it throws the pipeline's
// error.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "transport/shm/pipeline.h"

namespace brigade::shm {

// What an allreduce computes.
struct Arithmetic {
  std::string_view name;  // such as "fp32, sum"; the ranks check that theirs are equal
  std::size_t element_bytes = 1;
  // Combines `count` elements of the inputs, which are in rank order, and writes the result to
  // every output. An output may be one of the inputs.
  std::function<void(std::span<const void* const> inputs, std::span<void* const> outputs,
                     std::size_t count)>
      combine;
};

// Each returns a task for Pipeline::submit. The memory must live until that task has ended.
// `type` names the elements for the ranks' check, as in "fp32".
std::shared_ptr<Task> allreduce(Pipeline& pipeline, void* data, std::size_t count,
                                Arithmetic arithmetic);
// Rank r's output combines every rank's inputs[r]. It may be this rank's own inputs[r].
std::shared_ptr<Task> reduce_scatter(Pipeline& pipeline, std::vector<const void*> inputs,
                                     void* output, std::size_t count, Arithmetic arithmetic);
// outputs[r] becomes rank r's input. This rank's input may be its own output.
std::shared_ptr<Task> allgather(Pipeline& pipeline, const void* input, std::vector<void*> outputs,
                                std::size_t bytes, std::string_view type);
// The same in place, where the block of this pipeline's rank r is number `indices[r]` of `blocks`.
std::shared_ptr<Task> allgather_blocks(Pipeline& pipeline, void* blocks, std::size_t bytes,
                                       std::span<const int> indices,
                                       OpKind purpose = OpKind::allgather);
std::shared_ptr<Task> broadcast(Pipeline& pipeline, void* data, std::size_t bytes, int root,
                                std::string_view type);
// A barrier may stand for an operation that goes another way, so that its header is checked.
std::shared_ptr<Task> barrier(const Header& header = {OpKind::barrier, 0});
// The bitwise OR of every rank's flags, in place.
std::shared_ptr<Task> allreduce_or(Pipeline& pipeline, std::span<std::uint8_t> flags);

}  // namespace brigade::shm
