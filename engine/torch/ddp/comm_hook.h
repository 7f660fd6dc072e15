// A DDP communication hook in the transport's place.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "torch/ddp/model.h"

namespace brigade::ddp {

// It is used under its reducer's lock, and takes the GIL. A hook that raises, or returns the wrong
// thing, breaks the round as a transport's failure would.
class CommHook {
 public:
  // `hook` takes a GradBucket, and returns a future of the averaged buffer.
  explicit CommHook(pybind11::object hook);

  // For RoundConfig::reduce.
  std::function<EventPtr(Reduction)> reducer_for(Model& model, const BucketReducer& reducer);
  // Has the hook reduce a sparse gradient, in a bucket of its own as on stock DDP, and waits for
  // it.
  at::Tensor reduce_sparse(const at::Tensor& parameter, const at::Tensor& gradient,
                           std::size_t index, bool is_last);

 private:
  class Pending;

  // `parameters` are those of the bucket's slots.
  EventPtr reduce(const Reduction& job, Device& device, std::vector<at::Tensor> parameters,
                  std::size_t buckets);

  std::shared_ptr<pybind11::object> hook_;
  std::weak_ptr<Pending> last_;
};

}  // namespace brigade::ddp
