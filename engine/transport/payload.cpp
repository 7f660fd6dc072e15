#include "transport/payload.h"

namespace brigade {

Arrays Arrays::allreduce(void* data, std::size_t count, const ReduceKernel& kernel) {
  return {.count = count, .inputs = {data}, .outputs = {data}, .kernel = kernel};
}

Arrays Arrays::bitwise_or(std::span<std::uint8_t> bytes) {
  return allreduce(bytes.data(), bytes.size(), reduce_kernel(Buffer::Type::bytes, Operator::bor));
}

Arrays Arrays::broadcast(void* data, std::size_t bytes, int root) {
  return {Pattern::broadcast, bytes, {data}, {data}, root};
}

Arrays Arrays::all_gather(void* blocks, std::size_t block_bytes, const Membership& members) {
  std::vector<void*> rows(members.size());
  for (std::size_t rank = 0; rank < rows.size(); ++rank) {
    rows[rank] = static_cast<std::byte*>(blocks) + rank * block_bytes;
  }
  return {Pattern::all_gather, block_bytes, {rows[members.rank]}, rows};
}

// This runs for every bucket, so it does without string streams.
Header Reduction::header() const {
  std::string detail = name_of(type);
  if (!codec->leaves_alone(type)) (detail += " as ") += codec->name();
  (detail += ", /") += std::to_string(divisor);
  if (reduced.table) detail += ", measured";
  Header result(OpKind::bucket, count(), detail);
  result.bucket = static_cast<std::int64_t>(bucket);
  return result;
}

}  // namespace brigade
