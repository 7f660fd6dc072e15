// Has a DDP communication hook reduce the buckets, in the transport's place.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <vector>

#include "torch/ddp/model.h"

namespace brigade::ddp {

// A CommHook is used under its reducer's lock, and takes the GIL. A hook that raises, or returns
// the wrong thing, breaks the round as a transport's failure would.
class CommHook {
 public:
  // Returns a future of the averaged buffer. pybind11 takes the GIL to copy or drop such a
  // function, so any thread may do that.
  using Function = std::function<pybind11::object(c10d::GradBucket)>;

  explicit CommHook(Function hook) : hook_(std::move(hook)) {}

  // For RoundConfig::reduce.
  std::function<EventPtr(Reduction)> reducer_for(Model& model, const BucketReducer& reducer);
  // Has the hook reduce a sparse gradient, in a bucket of its own as on stock DDP, and waits for
  // the result.
  at::Tensor reduce_sparse(const at::Tensor& parameter, const at::Tensor& gradient,
                           std::size_t index, bool is_last);

 private:
  class Pending;

  // `parameters` are those of the bucket's slots.
  EventPtr reduce(const Reduction& job, Device& device, std::vector<at::Tensor> parameters,
                  std::size_t buckets);

  Function hook_;
  std::weak_ptr<Pending> last_;  // the bucket that the hook was given last
};

}  // namespace brigade::ddp
