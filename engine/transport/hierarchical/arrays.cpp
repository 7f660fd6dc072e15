#include "transport/hierarchical/arrays.h"

#include <cstring>
#include <utility>

namespace brigade::hierarchical {
namespace {

void bitwise_or(Payload::Inputs inputs, void* output, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    std::byte bits{};
    for (const void* input : inputs) bits |= static_cast<const std::byte*>(input)[i];
    static_cast<std::byte*>(output)[i] = bits;
  }
}

}  // namespace

Arrays::Arrays(Shape shape, std::vector<const void*> inputs, std::vector<void*> outputs,
               Combine ranks, Combine hosts)
    : inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      ranks_(std::move(ranks)),
      hosts_(std::move(hosts)) {
  this->shape = shape;
}

Arrays Arrays::barrier() { return allreduce_or(nullptr, 0); }

Arrays Arrays::broadcast(void* data, std::size_t bytes, int root, int rank) {
  return {{Pattern::broadcast, bytes, root}, {data}, {rank == root ? nullptr : data}};
}

// Only this rank's own row is ever read.
Arrays Arrays::all_gather(const void* input, std::vector<void*> outputs, std::size_t bytes) {
  std::vector inputs(outputs.size(), input);
  return {{Pattern::all_gather, bytes}, std::move(inputs), std::move(outputs)};
}

Arrays Arrays::allreduce_or(void* data, std::size_t bytes) {
  return {{Pattern::allreduce, bytes}, {data}, {data}, bitwise_or, bitwise_or};
}

const std::byte* Arrays::read(Cell cell, std::byte* /*scratch*/) {
  return static_cast<const std::byte*>(inputs_[cell.row]) + cell.slice.begin * shape.input_bytes;
}

std::byte* Arrays::place(Cell cell) {
  auto* output = static_cast<std::byte*>(outputs_[cell.row]);
  return output != nullptr ? output + cell.slice.begin * shape.result_bytes : nullptr;
}

void Arrays::write(Cell cell, const std::byte* results) {
  std::byte* output = place(cell);
  if (output == nullptr || output == results) return;
  std::memmove(output, results, cell.slice.size() * shape.result_bytes);
}

}  // namespace brigade::hierarchical
