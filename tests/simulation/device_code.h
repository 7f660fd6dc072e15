// Lets a host compiler take simple CUDA source, whose threads share nothing but atomic additions.
// CMakeLists.txt rewrites `kernel<<<shape>>>(arguments)` as `simulate(kernel, shape)(arguments)`.
#pragma once

#include <cuda_runtime.h>

#include <tuple>

#include "simulation/machine.h"

#undef __global__
#define __global__

inline uint3 blockIdx;
inline uint3 threadIdx;

template <class T>
T atomicAdd(T* total, T value) {
  return std::exchange(*total, *total + value);
}

// A pointer stands for the rest of its allocation, which the kernel writes unless that is const.
template <class... Parameters>
auto simulate(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, int /*shared*/,
              cudaStream_t stream) {
  using namespace brigade::simulation;
  return [=](Parameters... given) {
    Locked machine;
    Launch launch(machine, "a kernel");
    const auto resolve = [&]<class T>(T argument) {
      if constexpr (std::is_pointer_v<T>) {
        const auto allocation = machine->memory.find(argument);
        const auto at = reinterpret_cast<std::uintptr_t>(argument);
        const std::size_t bytes = allocation ? allocation->address + allocation->size - at : 1;
        const bool writes = !std::is_const_v<std::remove_pointer_t<T>>;
        return static_cast<T>(launch.touch(argument, bytes, writes));
      } else {
        return argument;
      }
    };
    launch.queue(stream, [=, arguments = std::tuple(resolve(given)...)] {
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) std::apply(kernel, arguments);
      }
      return true;
    });
  };
}
