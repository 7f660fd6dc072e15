#include <cstring>
#include <stdexcept>

#include "kernels/number.h"
#include "simulation/nccl_operation.h"

namespace brigade::simulation {
namespace {

// Calls `function` with a zero of that type.
template <class Function>
void with_element(int type, const Function& function) {
  if (type == ncclInt8) return function(std::int8_t{});
  if (type == ncclUint8) return function(std::uint8_t{});
  if (type == ncclInt32) return function(std::int32_t{});
  if (type == ncclUint32) return function(std::uint32_t{});
  if (type == ncclInt64) return function(std::int64_t{});
  if (type == ncclUint64) return function(std::uint64_t{});
  if (type == ncclFloat16) return function(Half{});
  if (type == ncclBfloat16) return function(BFloat{});
  if (type == ncclFloat32) return function(float{});
  if (type == ncclFloat64) return function(double{});
  throw std::runtime_error("sums of 8-bit floats are not simulated");
}

template <class T>
T combine(int op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMin || op == ncclMax) return (b < a) == (op == ncclMin) ? b : a;
    op == ncclProd ? __builtin_mul_overflow(a, b, &a) : __builtin_add_overflow(a, b, &a);
    return a;
  } else {
    if (op == ncclMin || op == ncclMax) return (widen(b) < widen(a)) == (op == ncclMin) ? b : a;
    return narrow<T>(op == ncclProd ? widen(a) * widen(b) : widen(a) + widen(b));
  }
}

// An average of floats scales each term by 1/N, rounded to their type.
template <class T>
void reduce_as(const Call& call, const std::vector<const char*>& terms, T* to, std::size_t count) {
  const int op = call.header.op;
  std::optional<T> factor;
  if (!call.factor.empty()) std::memcpy(&factor.emplace(), call.factor.data(), sizeof(T));
  if constexpr (!std::is_integral_v<T>) {
    if (op == ncclAvg) factor = narrow<T>(1.0 / static_cast<double>(terms.size()));
  }
  for (std::size_t rank = 0; rank < terms.size(); ++rank) {
    const T* term = reinterpret_cast<const T*>(terms[rank]);
    for (std::size_t at = 0; at < count; ++at) {
      const T value = factor ? combine(ncclProd, term[at], *factor) : term[at];
      to[at] = rank == 0 ? value : combine(op, to[at], value);
    }
  }
  if constexpr (std::is_integral_v<T>) {
    for (std::size_t at = 0; op == ncclAvg && at < count; ++at) to[at] /= T(terms.size());
  }
}

}  // namespace

std::size_t size_of_type(int type) {
  std::size_t size = 1;
  if (type <= ncclBfloat16) with_element(type, [&](auto zero) { size = sizeof zero; });
  return size;
}

void reduce(const Call& call, const std::vector<const char*>& terms, char* to, std::size_t bytes) {
  with_element(call.header.type, [&]<class T>(T) {
    reduce_as(call, terms, reinterpret_cast<T*>(to), bytes / sizeof(T));
  });
}

}  // namespace brigade::simulation
