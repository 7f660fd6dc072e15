// What the watchdog needs of Python and of torch.
#pragma once

#include "torch/store.h"
#include "trace/watch.h"

namespace brigade {

trace::Surroundings python_surroundings(TorchStore store);

}  // namespace brigade
