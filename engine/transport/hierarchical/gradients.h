// A bucket's gradients as a payload: the types that they travel in, their mean and their
// statistics.
#pragma once

#include <vector>

#include "transport/hierarchical/payload.h"
#include "transport/hierarchical/schedule.h"
#include "transport/transport.h"

namespace brigade::hierarchical {

class Gradients final : public Payload {
 public:
  // Both must outlive it.
  Gradients(const Reduction& job, const Topology& topology);

  const std::byte* read(Cell cell, std::byte* scratch) override;
  void combine_ranks(Inputs inputs, void* partials, std::size_t count) override;
  void combine_hosts(Inputs partials, void* results, std::size_t count) override;
  std::byte* place(Cell cell) override;
  void write(Cell cell, const std::byte* results) override;

 private:
  void combine_scaled(Inputs partials, void* results, std::size_t count) const;
  std::byte* slot_at(std::size_t at) const;

  const Reduction& job_;
  const int host_;
  const DType partial_;
  std::vector<double> scales_;  // what each host divides its sum by; empty if none does
};

}  // namespace brigade::hierarchical
