// Named ranges for profilers. Any thread may make one, and nothing throws.
#pragma once

#include <memory>

namespace brigade::trace {

// Opens a range in a framework's profiler, which lasts as long as the result. Returns null if that
// profiler is off.
using Profiler = std::shared_ptr<void> (*)(const char* name);

// A range that lasts as long as this object. It shows in NVTX if the build has CUDA, and in
// `profiler` if that is not null.
class Range {
 public:
  // `name` must be a literal.
  Range(const char* name, Profiler profiler);
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range();

 private:
  std::shared_ptr<void> in_profiler_;
};

}  // namespace brigade::trace
