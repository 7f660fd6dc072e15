// The reduce kernel for each of torch's types and operators. Any thread may ask for one.
#pragma once

#include <c10/core/ScalarType.h>

#include <string>

#include "kernels/cpu/reduce.h"

namespace brigade::backend {

// "float32".
std::string name_of(c10::ScalarType type);
const char* name_of(Operator op);

// A UsageError if the operator means nothing for the type. The kernel of a complex type is that of
// its parts, so each complex number counts as two elements.
ReduceKernel kernel_for(c10::ScalarType type, Operator op);

}  // namespace brigade::backend
