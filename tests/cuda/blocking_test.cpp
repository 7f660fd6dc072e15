// CUDA and NCCL have calls that wait for a peer or for the whole GPU, with no deadline. None may
// keep an error from its caller.
#include <barrier>
#include <latch>
#include <optional>

#include "bucket/round.h"
#include "cuda/support.h"
#include "device/cuda/host_copier.h"
#include "device/cuda/runtime.h"

namespace brigade::test {
namespace {

using namespace std::chrono_literals;

// Rank 1 goes on only when rank 0 is through, so a rank 0 that waits for it never ends.
void with_idle_peer(const std::function<void(Rank&, std::optional<Reducer>&)>& body,
                    const std::vector<std::size_t>& counts = {4}) {
  const int before = simulation::live_objects();
  {
    const simulation::Troubled troubled({.leaving_waits = true});
    std::latch through(1);
    run_everywhere(
        2,
        [&](Rank& rank) {
          rank.group->members.log = {};
          std::optional<Reducer> reducer(std::in_place, rank.communicator(), rank.specs(counts));
          if (rank.id() == 1) return through.wait();
          body(rank, reducer);
          reducer.reset();
          through.count_down();
        },
        2s);
  }
  CHECK(all_freed(before));
}

TEST_CASE("dropping a reducer does not wait for ever for the peers to drop theirs") {
  with_idle_peer([](Rank&, std::optional<Reducer>&) {});
}

TEST_CASE("an abort that blocks does not hold back the error") {
  with_idle_peer([](Rank& rank, std::optional<Reducer>& reducer) {
    reducer->ready(0, rank.gradient(Values(4, 1)));
    rank.expect_error<TimeoutError>([&] { reducer->finish(rank.stream()); }, {"rank 1"});
  });
}

TEST_CASE("a failed reducer can be dropped while another communicator's kernel is stuck") {
  with_idle_peer([](Rank& rank, std::optional<Reducer>& reducer) {
    const Gradient gradient = rank.gradient(Values(4, 1));
    const auto stuck = simulation::occupy(static_cast<cudaStream_t>(rank.stream()));
    reducer->ready(0, {gradient.data, 4, DType::fp32, rank.stream()});
    rank.expect_error<TimeoutError>([&] { reducer->finish(rank.stream()); }, {"rank 1"});
    reducer.reset();
  });
}

TEST_CASE("a thread that is held inside NCCL past the deadline ends the process") {
  std::optional<simulation::Troubled> stuck;
  std::optional<simulation::Troubled> blocking;
  std::atomic<bool> ended = false;
  std::size_t count = 4;
  SECTION("the caller's own") {}
  SECTION("that of a first call, behind a kernel that only an abort would end") { count = 8; }
  run_everywhere(
      1,
      [&](Rank& rank) {
        rank.group->members.log = {};
        rank.group->on_broken_gradients = [&] {
          ended = true;
          const simulation::Troubled relief({});
        };
        Reducer reducer(rank.communicator(), rank.specs({count, 4}), {.bucket_tensors = 1});
        const std::array gradients{rank.gradient(Values(count, 1)), rank.gradient(Values(4, 1))};
        stuck.emplace(simulation::Trouble{.nccl_rank = 0, .stuck = true});
        reducer.ready(1, gradients[1]);
        blocking.emplace(simulation::Trouble{.nccl_rank = 0, .stuck = true, .calls_block = true});
        rank.expect_error<Error>([&] { reducer.ready(0, gradients[0]); }, {"rank 0"});
      },
      1s);
  CHECK(ended);
}

TEST_CASE("a first call that never returns is given up on, and aborted only once it has") {
  const int before = simulation::live_objects();
  std::optional<simulation::Troubled> blocking;
  run_everywhere(
      1,
      [&](Rank& rank) {
        rank.group->members.log = {};
        Reducer reducer(rank.communicator(), rank.specs({4}));
        const Gradient gradient = rank.gradient(Values(4, 1));
        blocking.emplace(simulation::Trouble{.calls_block = true});
        rank.expect_error<TimeoutError>([&] { reducer.ready(0, gradient); },
                                        {"allreduce", "did not hear"});
      },
      1s);
  blocking.reset();
  CHECK(all_freed(before));
}

TEST_CASE("a copy that is given up on leaves the caller's memory alone") {
  std::string text = ".....";
  {
    cuda::Gpu gpu(0, {30s});
    const auto memory = gpu.allocate(5);
    cuda::HostCopier copier(gpu, 2);
    copier.upload(memory.get(), "bytes", 5);
    copier.download(text.data(), memory.get(), 5);
    CHECK(text == "bytes");

    text = ".....";
    const auto busy = simulation::occupy(cuda::native(copier.stream()));
    gpu.fault().set(std::make_exception_ptr(PeerError("a peer has gone")));
    CHECK_THROWS_AS(copier.download(text.data(), memory.get(), 5), PeerError);
  }  // the stream runs what it still has
  CHECK(text == ".....");
}

TEST_CASE("a rank that never chose a GPU makes no context on GPU 0") {
  simulation::take_contexts();
  run(shm_platform(), 2, [](Rank& rank) {
    const int gpu = 3 + rank.id();
    Reducer reducer(rank.communicator(), {{"t", 4, DType::fp32, DeviceId::cuda(gpu)}});
    reducer.finish();
  });
  CHECK(simulation::take_contexts() == std::set{3, 4});
}

TEST_CASE("a thread keeps the GPU that it chose") {
  run_everywhere(1, [](Rank& rank) {
    cudaSetDevice(5);
    Reducer(rank.communicator(), rank.specs({4})).finish();
    int current = 0;
    cudaGetDevice(&current);
    rank.expect(current == 5, "GPU 5 current");
  });
}

TEST_CASE("NCCL has connected its algorithms before the first backward") {
  run_everywhere(2, [](Rank& rank) {
    const std::vector<std::size_t> counts{4, 1000, 5000};
    Reducer reducer(rank.communicator(), rank.specs(counts), {.bucket_tensors = 1});
    const int before = simulation::counts(rank.id()).connections;
    reducer.finish(rank.stream());
    rank.expect(simulation::counts(rank.id()).connections == before, "no connection in a round");
  });
}

TEST_CASE("a communicator that the user has made non-blocking works too") {
  const simulation::Troubled troubled({.nonblocking = true});
  run_everywhere(3, [](Rank& rank) {
    Reducer reducer(rank.communicator(), rank.specs({4}));
    for (int step = 0; step < 8; ++step) {
      reducer.ready(0, rank.gradient(Values(4, step + rank.id())));
      reducer.finish(rank.stream());
      rank.expect(rank.read(reducer.result(0), 4), Values(4, step + 1));
    }
  });
}

}  // namespace
}  // namespace brigade::test
