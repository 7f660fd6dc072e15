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
  Brigade(const Communicator& communicator, Workload& workload, std::optional<double> eps)
      : workload_(workload),
        shape_(workload.shape()),
        measures_(eps.has_value()),
        reducer_(communicator, specs(), {.bucket_tensors = shape_.tensors, .statistics_eps = eps}) {
  }

  std::string name() const override { return measures_ ? "statistics" : "brigade"; }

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
      if (measures_ && reducer_.statistics(tensor).reduced.count != shape_.count) {
        throw Error(cat("the statistics of tensor ", tensor, " miss some of its values"));
      }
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
  bool measures_;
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

// Packs, calls a library's allreduce, and scales with brigade's own kernel.
class Pipeline final : public Copy {
 public:
  Pipeline(Workload& workload, int ranks, Peer peer)
      : Copy(workload), divisor_(ranks), peer_(std::move(peer)) {}

  std::string name() const override { return peer_.name; }

  void pass() override {
    const std::size_t count = shape_.tensors * shape_.count;
    const DType type = shape_.type;
    for (std::size_t first = 0; first < shape_.buckets * shape_.tensors; first += shape_.tensors) {
      for (std::size_t tensor = first; tensor < first + shape_.tensors; ++tensor) {
        copy(tensor, shape_.tensor_bytes());
      }
      std::byte* bucket = slot(first);
      peer_.allreduce(bucket, count, type);
      if (workload_.on_host()) {
        cpu::pack({bucket, type, bucket, type, count, divisor_});
      } else {
        workload_.device().mean(nullptr,
                                {{{nullptr, 0, count}}, bucket, type, bucket, type, divisor_});
      }
    }
  }

  void verify() override {
    for (std::size_t tensor = 0; tensor < shape_.buckets * shape_.tensors; ++tensor) {
      workload_.verify_mean(tensor, slot(tensor));
    }
  }

 private:
  double divisor_;
  Peer peer_;
};

template <DType type>
void add(void* part, void* total, int* count, MPI_Datatype* /*element*/) {
  const std::array<const void*, 2> inputs{part, total};
  cpu::sum({inputs, {&total, 1}, type, type, static_cast<std::size_t>(*count)});
}

// MPI has no 16-bit sum, so it gets one made of brigade's own kernel.
Allreduce plain_mpi(DType type) {
  std::shared_ptr<MPI_Op> sum(new MPI_Op(MPI_SUM), [](MPI_Op* operation) {
    if (*operation != MPI_SUM) MPI_Op_free(operation);
    delete operation;
  });
  MPI_Datatype element = type == DType::fp64 ? MPI_DOUBLE : MPI_FLOAT;
  if (size_of(type) == 2) {
    MPI_Op_create(type == DType::fp16 ? add<DType::fp16> : add<DType::bf16>, 1, sum.get());
    element = MPI_UINT16_T;
  }
  return [=](void* data, std::size_t count, DType /*type*/) {
    MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(count), element, *sum, MPI_COMM_WORLD);
  };
}

Peer usual_peer(const Workload& workload) {
#ifdef BRIGADE_HAS_CUDA
  if (!workload.on_host()) return {"NCCL", plain_nccl()};
#endif
  return {"MPI", plain_mpi(workload.shape().type)};
}

}  // namespace

std::vector<std::unique_ptr<Contender>> make_contenders(const Communicator& communicator,
                                                        Workload& workload, const Extras& extras) {
  const int ranks = communicator.size();
  std::vector<std::unique_ptr<Contender>> contenders;
  contenders.push_back(std::make_unique<Brigade>(communicator, workload, std::nullopt));
  contenders.push_back(std::make_unique<Pipeline>(workload, ranks, usual_peer(workload)));
  contenders.push_back(std::make_unique<Copy>(workload));
  if (extras.statistics)
    contenders.push_back(std::make_unique<Brigade>(communicator, workload, 1e-8));
  for (const Peer& peer : extras.peers) {
    contenders.push_back(std::make_unique<Pipeline>(workload, ranks, peer));
  }
  return contenders;
}

}  // namespace brigade::bench
