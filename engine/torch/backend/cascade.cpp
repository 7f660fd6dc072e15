#include "torch/backend/cascade.h"

#include <atomic>
#include <utility>

namespace brigade::backend {
namespace {

thread_local Cascade* current_cascade = nullptr;

}  // namespace

void Cascade::start(const Callback& cause) {
  Cascade cascade;
  const Scoped inside(current_cascade, &cascade);
  cause();
  while (!cascade.due_.empty()) cascade.due_.extract(cascade.due_.begin()).mapped()();
}

Cascade::Callback Cascade::attach(Callback callback) {
  static std::atomic<std::uint64_t> attached{0};
  return [number = ++attached, callback = std::move(callback)] {
    if (current_cascade == nullptr) return start(callback);
    current_cascade->due_.emplace(number, callback);
  };
}

Scoped<Cascade*> Cascade::leave() { return {current_cascade, nullptr}; }

}  // namespace brigade::backend
