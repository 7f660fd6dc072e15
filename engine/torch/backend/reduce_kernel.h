// The arithmetic of an allreduce, for each of torch's operators and types.
//
// Any thread may use one.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>
#include <string>

namespace brigade::backend {

enum class Operator : std::uint8_t { sum, avg, product, min, max, band, bor, bxor };

// "float32".
std::string name_of(c10::ScalarType type);

// Values are combined in rank order. Floats narrower than fp32 are combined in fp32 and rounded
// once, NaN wins a min or a max, integers wrap, and an integer mean is rounded towards zero.
class ReduceKernel {
 public:
  // A UsageError if the operator means nothing for the type.
  ReduceKernel(c10::ScalarType type, Operator op);

  Operator op() const { return op_; }
  // "float32, sum".
  std::string name() const;
  // Writes the result for `count` elements to every output. An output may be one of the inputs.
  void operator()(std::span<const void* const> inputs, std::span<void* const> outputs,
                  std::size_t count) const;

  // The same in two stages, for `ranks` on several hosts. The first combines one host's inputs into
  // partials, which lose nothing. The second combines the hosts' partials.
  std::size_t partial_bytes() const;
  void combine_ranks(std::span<const void* const> inputs, void* partials, std::size_t count) const;
  void combine_hosts(std::span<const void* const> partials, void* output, std::size_t count,
                     int ranks) const;

  // A mean is taken over `ranks`.
  using Kernel = void (*)(std::span<const void* const>, std::span<void* const>, std::size_t,
                          std::size_t ranks);
  struct Kernels {
    Kernel whole = nullptr;
    Kernel first = nullptr;
    Kernel second = nullptr;
    std::size_t partial_bytes = 0;
  };

 private:
  // A complex number counts as two.
  std::size_t reals(std::size_t count) const;

  c10::ScalarType type_;
  Operator op_;
  Kernels kernels_;
};

}  // namespace brigade::backend
