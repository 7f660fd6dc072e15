#include "transport/exact.h"

#include <array>
#include <cmath>

#include "kernels/number.h"

namespace brigade {
namespace {

using Inputs = std::span<const void* const>;

template <class T, class Combine>
void fold_by(Inputs inputs, void* output, std::size_t count, Combine combine) {
  for (std::size_t i = 0; i < count; ++i) {
    T result = static_cast<const T*>(inputs.front())[i];
    for (const void* input : inputs.subspan(1)) {
      result = combine(result, static_cast<const T*>(input)[i]);
    }
    static_cast<T*>(output)[i] = result;
  }
}

template <class T>
void fold(Inputs inputs, void* output, std::size_t count, Reduce reduce) {
  const bool least = reduce == Reduce::min;
  if constexpr (!std::is_integral_v<T>) {
    fold_by<T>(inputs, output, count, [least](T a, T b) {
      return std::isnan(widen(b)) || (least ? widen(b) < widen(a) : widen(b) > widen(a)) ? b : a;
    });
  } else if (reduce == Reduce::sum) {  // without a sign, an overflow is defined
    fold_by<std::make_unsigned_t<T>>(inputs, output, count, [](auto a, auto b) { return a + b; });
  } else {
    fold_by<T>(inputs, output, count,
               [least](T a, T b) { return (least ? b < a : b > a) ? b : a; });
  }
}

struct TypeInfo {
  const char* name;
  std::size_t size;
  void (*fold)(Inputs, void*, std::size_t, Reduce);
};

const TypeInfo& info_of(Buffer::Type type) {
  static constexpr std::array<TypeInfo, 9> types{{{"fp32", 4, fold<float>},
                                                  {"fp64", 8, fold<double>},
                                                  {"fp16", 2, fold<Half>},
                                                  {"bf16", 2, fold<BFloat>},
                                                  {"int32", 4, fold<std::int32_t>},
                                                  {"int64", 8, fold<std::int64_t>},
                                                  {"uint32", 4, fold<std::uint32_t>},
                                                  {"uint64", 8, fold<std::uint64_t>},
                                                  {"bytes", 1, nullptr}}};
  return types.at(static_cast<std::size_t>(type));
}

}  // namespace

std::size_t size_of(Buffer::Type type) { return info_of(type).size; }
const char* name_of(Buffer::Type type) { return info_of(type).name; }

const char* name_of(Reduce reduce) {
  static constexpr std::array names{"sum", "mean", "min", "max"};
  return names.at(static_cast<std::size_t>(reduce));
}

std::string Exact::name() const { return std::string(name_of(type)) + ", " + name_of(reduce); }

void Exact::operator()(Inputs inputs, void* output, std::size_t count) const {
  info_of(type).fold(inputs, output, count, reduce);
}

}  // namespace brigade
