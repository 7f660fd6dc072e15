// The memory that a communicator's collectives work on.
#pragma once

#include <brigade/error.h>
#include <brigade/types.h>

#include <string>
#include <type_traits>

namespace brigade {

// What an allreduce makes of the ranks' values.
enum class Reduce : std::uint8_t { sum, mean, min, max };

// Points at an array that the caller owns. The type of its elements comes from the pointer:
//
//   {&loss, 1}    a_vector    {weights, count, DeviceId::cuda(0)}    {halves, count, DType::bf16}
struct Buffer {
  // An element of any other C++ type counts as `bytes`, which can be moved but not reduced.
  enum class Type : std::uint8_t { fp32, fp64, fp16, bf16, int32, int64, uint32, uint64, bytes };

  static constexpr Type type_for(DType type) {
    switch (type) {
      case DType::fp32:
        return Type::fp32;
      case DType::fp64:
        return Type::fp64;
      case DType::fp16:
        return Type::fp16;
      case DType::bf16:
        return Type::bf16;
    }
    return Type::bytes;
  }

  template <class T>
  requires std::is_trivially_copyable_v<T> Buffer(T* data, std::size_t count, DeviceId device = {})
      : data(data),
        count(type_of<T>() == Type::bytes ? count * sizeof(T) : count),
        type(type_of<T>()),
        device(device),
        writable(!std::is_const_v<T>) {}

  // For 16-bit numbers, and for pointers to void.
  template <class T>
  Buffer(T* data, std::size_t count, DType type, DeviceId device = {})
      : data(data),
        count(count),
        type(type_for(type)),
        device(device),
        writable(!std::is_const_v<T>) {
    if constexpr (!std::is_void_v<T>) {
      const bool holds_them = sizeof(T) == 1 || sizeof(T) == size_of(type);  // as raw storage
      if (type_of<T>() == Type::bytes ? holds_them : type_of<T>() == this->type) return;
      throw UsageError(std::string("a buffer of ") + name_of(type) +
                       " was given a pointer to numbers of another type.");
    }
  }

  // All of a container in host memory.
  template <class Container>
  requires requires(Container& all) { all.data() + all.size(); }
  // NOLINTNEXTLINE(bugprone-forwarding-reference-overload): a Buffer fails the constraint
  Buffer(Container&& all) : Buffer(all.data(), all.size()) {}

  const void* data;
  std::size_t count;  // of elements of `type`
  Type type;
  DeviceId device;
  bool writable;

 private:
  template <class T>
  static constexpr Type type_of() {
    if (std::is_same_v<const T, const float>) return Type::fp32;
    if (std::is_same_v<const T, const double>) return Type::fp64;
    if (!std::is_integral_v<T> || (sizeof(T) != 4 && sizeof(T) != 8)) return Type::bytes;
    if (std::is_signed_v<T>) return sizeof(T) == 4 ? Type::int32 : Type::int64;
    return sizeof(T) == 4 ? Type::uint32 : Type::uint64;
  }
};

}  // namespace brigade
