#include "transport/transport.h"

namespace brigade {

// This runs for every bucket, so it keeps clear of streams.
Header Reduction::header() const {
  std::string detail = name_of(type);
  if (wire != type) (detail += " as ") += name_of(wire);
  (detail += ", /") += std::to_string(divisor);
  if (reduced.table) detail += ", measured";
  Header result(OpKind::bucket, count(), detail);
  result.bucket = static_cast<std::int64_t>(bucket);
  return result;
}

}  // namespace brigade
