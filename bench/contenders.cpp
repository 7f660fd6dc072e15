#include "contenders.h"

#include <mpi.h>

#include <array>
#include <cstring>
#include <utility>

#include "core/text.h"
#include "cuda/gpu.h"
#include "kernels/cpu/kernels.h"

namespace brigade::bench {
namespace {

// Through the public API, with the close of the round included.
class Brigade final : public Contender {
 public:
  Brigade(const Communicator& communicator, Workload& workload)
      : workload_(workload),
        shape_(workload.shape()),
        reducer_(communicator, specs(), {.bucket_tensors = shape_.tensors}) {}

  std::string name() const override { return "brigade"; }

  void pass() override {
    for (std::size_t tensor = shape_.buckets * shape_.tensors; tensor-- > 0;) {
      reducer_.ready(tensor, {workload_.gradient(tensor), shape_.count, shape_.type});
      if (tensor % shape_.tensors == 0) reducer_.wait(tensor);
    }
    reducer_.finish();
  }

  void verify() override {
    for (std::size_t tensor = 0; tensor < shape_.buckets * shape_.tensors; ++tensor) {
      workload_.verify_mean(tensor, reducer_.result(tensor));
    }
  }

 private:
  std::vector<TensorSpec> specs() const {
    std::vector<TensorSpec> result(shape_.buckets * shape_.tensors);
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] = {cat("t", i), shape_.count, shape_.type, workload_.device().id()};
    }
    return result;
  }

  Workload& workload_;
  Workload::Shape shape_;
  Reducer reducer_;
};

// Copies each bucket's tensors into a buffer of its own, and then does whatever a subclass adds.
class Copy : public Contender {
 public:
  explicit Copy(Workload& workload)
      : workload_(workload),
        shape_(workload.shape()),
        buckets_(workload.device().allocate(shape_.bytes())) {}

  std::string name() const override { return "memcpy"; }

  // One call for the whole bucket is the fastest copy there is.
  void pass() override {
    for (std::size_t bucket = 0; bucket < shape_.buckets; ++bucket) {
      const std::size_t first = bucket * shape_.tensors;
      copy(first, shape_.bucket_bytes());
    }
  }

  void verify() override {
    for (std::size_t tensor = 0; tensor < shape_.buckets * shape_.tensors; ++tensor) {
      workload_.verify_copy(tensor, slot(tensor));
    }
  }

 protected:
  std::byte* slot(std::size_t tensor) const {
    return buckets_.get() + tensor * shape_.tensor_bytes();
  }

  void copy(std::size_t tensor, std::size_t bytes) {
    if (workload_.on_host()) {
      std::memcpy(slot(tensor), workload_.gradient(tensor), bytes);
    } else {
      workload_.device().copy(nullptr, slot(tensor), workload_.gradient(tensor), bytes);
    }
  }

  Workload& workload_;
  Workload::Shape shape_;

 private:
  std::shared_ptr<std::byte> buckets_;
};

// MPI has no 16-bit sum, so it gets one made of brigade's own kernel. So is its scale.
class MpiPipeline final : public Copy {
 public:
  MpiPipeline(Workload& workload, int ranks) : Copy(workload), ranks_(ranks) {
    if (size_of(shape_.type) > 2) return;
    MPI_Op_create(shape_.type == DType::fp16 ? add<DType::fp16> : add<DType::bf16>, 1, &sum_);
  }
  ~MpiPipeline() override {
    if (sum_ != MPI_SUM) MPI_Op_free(&sum_);
  }

  std::string name() const override { return "MPI"; }

  void pass() override {
    const std::size_t count = shape_.tensors * shape_.count;
    MPI_Datatype element = shape_.type == DType::fp64   ? MPI_DOUBLE
                           : shape_.type == DType::fp32 ? MPI_FLOAT
                                                        : MPI_UINT16_T;
    for (std::size_t first = 0; first < shape_.buckets * shape_.tensors; first += shape_.tensors) {
      for (std::size_t tensor = first; tensor < first + shape_.tensors; ++tensor) {
        copy(tensor, shape_.tensor_bytes());
      }
      MPI_Allreduce(MPI_IN_PLACE, slot(first), static_cast<int>(count), element, sum_,
                    MPI_COMM_WORLD);
      cpu::pack({slot(first), shape_.type, slot(first), shape_.type, count, 1.0 * ranks_});
    }
  }

  void verify() override {
    for (std::size_t tensor = 0; tensor < shape_.buckets * shape_.tensors; ++tensor) {
      workload_.verify_mean(tensor, slot(tensor));
    }
  }

 private:
  template <DType type>
  static void add(void* part, void* total, int* count, MPI_Datatype* /*element*/) {
    const std::array<const void*, 2> inputs{part, total};
    cpu::sum({inputs, {&total, 1}, type, type, static_cast<std::size_t>(*count)});
  }

  int ranks_;
  MPI_Op sum_ = MPI_SUM;
};

// The scale is brigade's own mean kernel.
class NcclPipeline final : public Copy {
 public:
  NcclPipeline(Workload& workload, int ranks, Allreduce allreduce)
      : Copy(workload), ranks_(ranks), allreduce_(std::move(allreduce)) {}

  std::string name() const override { return "NCCL"; }

  void pass() override {
    const std::size_t count = shape_.tensors * shape_.count;
    for (std::size_t first = 0; first < shape_.buckets * shape_.tensors; first += shape_.tensors) {
      for (std::size_t tensor = first; tensor < first + shape_.tensors; ++tensor) {
        copy(tensor, shape_.tensor_bytes());
      }
      allreduce_(slot(first), count, shape_.type);
      workload_.device().mean(nullptr, {{{nullptr, 0, count}},
                                        slot(first),
                                        shape_.type,
                                        slot(first),
                                        shape_.type,
                                        1.0 * ranks_});
    }
  }

  void verify() override {
    for (std::size_t tensor = 0; tensor < shape_.buckets * shape_.tensors; ++tensor) {
      workload_.verify_mean(tensor, slot(tensor));
    }
  }

 private:
  int ranks_;
  Allreduce allreduce_;
};

std::unique_ptr<Contender> make_pipeline(Workload& workload, int ranks) {
#ifdef BRIGADE_HAS_CUDA
  if (!workload.on_host()) return std::make_unique<NcclPipeline>(workload, ranks, plain_nccl());
#endif
  return std::make_unique<MpiPipeline>(workload, ranks);
}

}  // namespace

std::vector<std::unique_ptr<Contender>> make_contenders(const Communicator& communicator,
                                                        Workload& workload) {
  std::vector<std::unique_ptr<Contender>> contenders;
  contenders.push_back(std::make_unique<Brigade>(communicator, workload));
  contenders.push_back(make_pipeline(workload, communicator.size()));
  contenders.push_back(std::make_unique<Copy>(workload));
  return contenders;
}

}  // namespace brigade::bench
