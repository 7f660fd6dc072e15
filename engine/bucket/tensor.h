// The description of a tensor that plans and rounds work from. A plain value, with no gradient.
#pragma once

#include <brigade/reducer.h>

#include <string>

#include "transport/codec.h"

namespace brigade {

// What the engine knows of one tensor.
struct TensorEntry : TensorSpec {
  const Codec* codec = &Codec::of(type);  // how its gradient travels
  // Whatever else must be equal on all ranks for the elements to line up, in words: "shape [3, 4]".
  std::string arrangement{};
  // A tensor outside the plan has no slot, but the ranks can still agree on facts about it.
  bool planned = true;
};

}  // namespace brigade
