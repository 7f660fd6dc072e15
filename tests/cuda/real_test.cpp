// What the real CUDA runtime and NCCL must do, with a GPU or without one.
#include "device/cuda/runtime.h"
#include "support/rig.h"
#include "transport/nccl/library.h"

namespace brigade::test {
namespace {

TEST_CASE("the real NCCL has every function that the wire calls", "[libraries]") {
  const auto library = nccl::Library::load();
  CHECK(std::string(library.get_error_string(ncclSuccess)) == "no error");
}

TEST_CASE("asking for a GPU that is not there names the cause and the cure", "[libraries]") {
  int gpus = 0;
  const cudaError_t status = cudaGetDeviceCount(&gpus);
  const char* cure = status == cudaSuccess         ? "no more ranks"
                     : status == cudaErrorNoDevice ? "sees no GPU"
                                                   : "driver";
  run(shm_platform(), 2, [&](Rank& rank) {
    rank.expect_error<Error>(
        [&] {
          Reducer(rank.communicator(), {{"t", 4, DType::fp32, DeviceId::cuda(99)}});
        },
        {"cuda:99", cure});
    Reducer host(rank.communicator(), rank.specs({1}));
    host.ready(0, rank.gradient({2.0 * rank.id()}));
    host.finish();
    rank.expect(rank.read(host.result(0), 1), {1});
  });
}

// Hidden, because it needs 9 GiB of the GPU's memory.
TEST_CASE("a GPU takes tensors of more than 2^31 elements", "[.large]") {
  run_everywhere(1, [](Rank& rank) {
    const std::size_t count = (std::size_t{1} << 31) + 77;
    Reducer reducer(rank.communicator(), rank.specs({count}, DType::bf16));
    const auto source = rank.device->allocate(2 * count);
    const Values end = integers(100, 1);
    rank.write(source.get() + 2 * (count - 100), end, DType::bf16);
    reducer.ready(0, {source.get(), count, DType::bf16, rank.stream()});
    reducer.finish(rank.stream());
    const auto* result = static_cast<std::byte*>(reducer.result(0));
    rank.expect(rank.read(result + 2 * (count - 100), 100, DType::bf16), end);
  });
}

}  // namespace
}  // namespace brigade::test
