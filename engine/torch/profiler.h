// Ranges that torch.profiler shows too.
#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <utility>

#include "trace/range.h"

namespace brigade {

inline std::shared_ptr<void> torch_profiler(const char* name) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return nullptr;
  auto range = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  range->before(name);
  return range;
}

}  // namespace brigade
