// An optimizer's update of one element, for the host and for CUDA kernels alike.
//
// Arithmetic is in fp64 for fp64 weights, else in fp32. Only the lerp is a fused operation, on
// every machine. So an element's result depends on neither the machine nor where a run of elements
// begins.
#pragma once

#include <cmath>

#include "kernels/moments.h"

namespace brigade {

enum class Formula : std::uint8_t {
  none,  // the weights stay as they are, and are only copied
  adam,
  sgd,
  muon,  // the caller has worked out the direction, and put it in `second`
};

template <class R>
struct UpdateTerms {
  R factor = 1;  // of the gradient: for the clip, the loss scale, and the sign
  R l2 = 0;      // so much of the weight is added to the gradient
  R decay = 1;   // of the weight
  R rate = 0;
  // A moment becomes keep * itself + gain * what is new.
  R first_keep = 0;
  R first_gain = 0;
  R second_keep = 0;
  R second_gain = 0;
  bool nesterov = false;
  AdamTerms<R> adam{};

  template <class To>
  BRIGADE_HOST_DEVICE UpdateTerms<To> as() const {
    return {To(factor),     To(l2),          To(decay),       To(rate), To(first_keep),
            To(first_gain), To(second_keep), To(second_gain), nesterov, adam.template as<To>()};
  }
};

// A run of one tensor's elements. Either all three types are fp64, or none is.
struct Update {
  Formula formula{};
  DType type{};  // of the weights, and of their copy
  DType gradient_type{};
  DType state_type{};  // of the three moments
  std::size_t count = 0;
  void* weights = nullptr;
  const void* gradient = nullptr;
  // Each of these may be null, but Adam needs `first` and `second`.
  void* first = nullptr;    // Adam's exp_avg, or SGD's momentum buffer
  void* second = nullptr;   // Adam's exp_avg_sq
  void* largest = nullptr;  // AMSGrad's maximum of exp_avg_sq
  void* master = nullptr;   // 16-bit weights in fp32
  void* copy = nullptr;     // gets the new weights too
  // Whether `copy` gets the direction in place of the new weights. The type is then fp32 or fp64.
  // Plain SGD with the direction as its gradient, and the same decay and rate, gives the same
  // weights.
  bool copies_direction = false;
  UpdateTerms<double> terms{};

  // The same update for some of the elements, with no `copy`.
  Update part(std::size_t begin, std::size_t size) const {
    const auto advance = [begin](auto*& data, DType of) {
      if (data != nullptr) data = static_cast<char*>(const_cast<void*>(data)) + begin * size_of(of);
    };
    Update result = *this;
    advance(result.weights, type);
    advance(result.gradient, gradient_type);
    advance(result.first, state_type);
    advance(result.second, state_type);
    advance(result.largest, state_type);
    advance(result.master, DType::fp32);
    result.copy = nullptr;
    result.count = size;
    return result;
  }
};

// The value that an array of this type would hold.
template <class R>
BRIGADE_HOST_DEVICE R rounded_to(DType type, R value) {
  if (type == DType::fp16) return widen(narrow<Half>(value));
  return type == DType::bf16 ? widen(narrow<BFloat>(value)) : value;
}

// One element of each array, or zero where there is no array.
template <class R>
struct Element {
  R weight;
  R gradient;
  R first;
  R second;
  R largest;
  R master;
};

// Leaves the new weight in `weight`, not yet rounded, and returns the direction.
// kernels/cpu/update.cpp has the same arithmetic in vectors.
template <class R>
BRIGADE_HOST_DEVICE R apply(const Update& job, const UpdateTerms<R>& terms, Element<R>& x) {
  // A master weight that does not round to its weight is ignored: either the master has not been
  // set yet, or the script has written the weight.
  if (job.master != nullptr && rounded_to(job.type, x.master) == x.weight) x.weight = x.master;
  R gradient = x.gradient * terms.factor;
  if (terms.l2 != 0) gradient += x.weight * terms.l2;
  R step = gradient;
  if (job.formula != Formula::sgd) {  // torch's lerp, which starts from the nearer end
    const bool near = terms.first_gain < R(0.5);
    x.first = std::fma(near ? terms.first_gain : terms.first_gain - 1, gradient - x.first,
                       near ? x.first : gradient);
    step = x.second;
  } else if (job.first != nullptr) {
    x.first = x.first * terms.first_keep + gradient * terms.first_gain;
    step = terms.nesterov ? gradient + x.first * terms.first_keep : x.first;
  }
  if (job.formula == Formula::adam) {
    x.second = x.second * terms.second_keep + gradient * terms.second_gain * gradient;
    x.largest = x.second <= x.largest ? x.largest : x.second;  // so a NaN goes through
    step = terms.adam.update(x.first, job.largest != nullptr ? x.largest : x.second);
  }
  x.weight = x.weight * terms.decay - step * terms.rate;
  return step;
}

}  // namespace brigade
