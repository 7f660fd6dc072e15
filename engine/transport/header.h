// What a rank says about each operation, so that its peers can check that they are in the same one.
//
// Plain values and pure functions.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/membership.h"
#include "trace/ring.h"

namespace brigade {

enum class OpKind : std::uint8_t {
  bucket,
  allreduce_or,
  allreduce,
  broadcast,
  allgather,
  reduce_scatter,
  barrier,
  gather,
  scatter,
  all_to_all,
  optimizer_step,
  optimizer_update,
};

// Plain bytes, equal on all ranks.
struct Header {
  Header() = default;
  // `detail` holds whatever else must match, in words: "fp32, sum". Its first 31 bytes are kept.
  Header(OpKind operation, std::uint64_t count, std::string_view detail = {});

  std::uint64_t channel = 0;
  std::uint64_t sequence = 0;
  std::uint64_t count = 0;  // of elements; of bytes if the operation has no type
  std::int64_t bucket = -1;
  std::array<char, 31> detail{};
  OpKind operation{};

  bool operator==(const Header&) const = default;
};

// Its detail is "bytes from 3", and then the `note`.
Header broadcast_header(const Membership& members, std::size_t bytes, int root,
                        std::string_view note = {});

// The operation as the trace records it. The result refers to the header.
trace::Call call_of(const Header& header);

// "allreduce #12 (1024 x fp32, sum)".
std::string describe(const Header& header);

// Throws a MismatchError that shows both sides, unless they are equal.
void check_headers(const Membership& members, const Header& mine, int peer, const Header& theirs);

// The start of a TimeoutError. `missing` may be empty, if that is not known.
std::string describe_timeout(const Membership& members, const Header& header,
                             std::span<const int> missing);

}  // namespace brigade
