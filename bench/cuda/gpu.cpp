#include "gpu.h"

#include <brigade/error.h>
#include <mpi.h>

#include "core/environment.h"
#include "core/text.h"
#include "device/cuda/device.h"
#include "device/cuda/runtime.h"
#include "transport/nccl/library.h"

namespace brigade::bench {

std::unique_ptr<Device> open_gpu(int local_rank) {
  int gpus = 0;
  cudaGetDeviceCount(&gpus);  // making the device explains a failure
  const int index = gpus == 1 ? 0 : local_rank;
  if (gpus > 0 && index >= gpus) {  // not a UsageError, which all ranks would have to share
    throw Error(cat("local rank ", index, " has no GPU: this host shows ", gpus,
                    ". Start no more ranks on it than that."));
  }
  auto gpu = std::make_unique<cuda::Gpu>(index, WaitPolicy{Environment::read().timeout});
  cuda::check(cudaSetDevice(index), index, "work");
  return gpu;
}

std::string gpu_name() {
  int index = 0;
  cudaGetDevice(&index);
  cudaDeviceProp properties{};
  cuda::check(cudaGetDeviceProperties(&properties, index), index, "read the properties");
  return properties.name;
}

Allreduce plain_nccl() {
  const auto nccl = nccl::Library::load();
  const auto check = [nccl](ncclResult_t result) {
    if (result != ncclSuccess) throw Error(cat("NCCL failed: ", nccl.get_error_string(result)));
  };
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  ncclUniqueId id{};
  if (rank == 0) check(nccl.get_unique_id(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  ncclComm_t opened = nullptr;
  check(nccl.init_rank_config(&opened, ranks, id, rank, &config));
  const std::shared_ptr<ncclComm> communicator(opened, nccl.abort);
  return [=](void* data, std::size_t count, DType type) {
    check(nccl.all_reduce(data, data, count, nccl::type_of(Buffer::type_for(type)), ncclSum,
                          communicator.get(), nullptr));
  };
}

}  // namespace brigade::bench
