// A DDP communication hook in the transport's place.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "bucket/bucket.h"
#include "torch/ddp/tensors.h"

namespace brigade::ddp {

class CommHook {
 public:
  // `hook` takes a GradBucket, and returns a future of the averaged buffer.
  explicit CommHook(pybind11::object hook);

  // `parameters` are those of the bucket's slots.
  EventPtr reduce(const Reduction& job, Device& device, std::vector<at::Tensor> parameters,
                  std::size_t buckets);

 private:
  class Pending;

  std::shared_ptr<pybind11::object> hook_;
  std::weak_ptr<Pending> last_;
};

}  // namespace brigade::ddp
