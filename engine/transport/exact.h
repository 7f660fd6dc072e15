// The reductions that never round: minima, maxima, and sums of integers. Their result does not
// depend on the order of the ranks, so a transport may group them as it likes.
//
// Plain values and pure functions.
#pragma once

#include <brigade/buffer.h>

#include <span>
#include <string>

namespace brigade {

constexpr bool is_floating(Buffer::Type type) { return type <= Buffer::Type::bf16; }
std::size_t size_of(Buffer::Type type);
const char* name_of(Buffer::Type type);
const char* name_of(Reduce reduce);

struct Exact {
  Buffer::Type type{};
  Reduce reduce{};

  // "int64, sum".
  std::string name() const;
  // In host memory. The output may be one of the inputs. A NaN among them is the result.
  void operator()(std::span<const void* const> inputs, void* output, std::size_t count) const;
};

}  // namespace brigade
