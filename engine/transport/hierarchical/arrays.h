// A payload in plain arrays.
#pragma once

#include <functional>
#include <vector>

#include "transport/hierarchical/payload.h"

namespace brigade::hierarchical {

class Arrays final : public Payload {
 public:
  using Combine = std::function<void(Inputs inputs, void* output, std::size_t count)>;

  // An array for each row: null where this rank has no input, or wants no result. A row's input may
  // be its output.
  Arrays(Shape shape, std::vector<const void*> inputs, std::vector<void*> outputs,
         Combine ranks = {}, Combine hosts = {});

  static Arrays barrier();
  static Arrays broadcast(void* data, std::size_t bytes, int root, int rank);
  static Arrays all_gather(const void* input, std::vector<void*> outputs, std::size_t bytes);
  static Arrays allreduce_or(void* data, std::size_t bytes);

  const std::byte* read(Cell cell, std::byte* scratch) override;
  void combine_ranks(Inputs inputs, void* partials, std::size_t count) override {
    ranks_(inputs, partials, count);
  }
  void combine_hosts(Inputs partials, void* results, std::size_t count) override {
    hosts_(partials, results, count);
  }
  std::byte* place(Cell cell) override;
  void write(Cell cell, const std::byte* results) override;

 private:
  std::vector<const void*> inputs_;
  std::vector<void*> outputs_;
  Combine ranks_;
  Combine hosts_;
};

}  // namespace brigade::hierarchical
