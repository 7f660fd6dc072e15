// Options name tensors and count them, and a model can change after they were given.
#pragma once

#include <span>

#include "bucket/tensor.h"

namespace brigade {

// Drops from the options what no longer applies to any tensor. A saved plan keeps its buckets, and
// gets a last one for the tensors that it does not know.
void refit(Options& options, std::span<const TensorEntry> tensors);

}  // namespace brigade
