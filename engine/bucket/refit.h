// Adapts a reducer's options to a model that has changed since they were given: they may name
// tensors that are gone, or cut after an index that no longer exists. Any thread may call it.
#pragma once

#include <span>

#include "bucket/tensor.h"

namespace brigade {

// Drops from the options what no longer applies to any tensor. A saved plan keeps its buckets, and
// gets a last one for the tensors that it does not know.
void refit(Options& options, std::span<const TensorEntry> tensors);

}  // namespace brigade
