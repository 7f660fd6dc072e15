// One of three ranks of a C++ trainer, of which one gets into trouble in step 3.
//
//   troubled-rank shm|mpi|nccl TROUBLE VICTIM FOLDER [RANK]
//
// It leaves what happened to it in FOLDER/outcome-RANK. With "nccl" the GPUs are simulated.
#include <brigade/brigade.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "bucket/round.h"
#ifdef BRIGADE_HAS_MPI
#include "transport/mpi/network.h"
#endif
#ifdef BRIGADE_HAS_CUDA
#include "simulation/simulation.h"
#endif

namespace brigade::test {
namespace {

using namespace std::chrono_literals;

constexpr int ranks = 3;
constexpr std::size_t count = 1000;

void write_file(const std::string& path, const std::string& text) {
  std::ofstream(path + "~") << text;
  std::filesystem::rename(path + "~", path);
}

class FileStore final : public Store {
 public:
  explicit FileStore(std::string folder) : folder_(std::move(folder)) {}
  void set(const std::string& key, const std::string& value) override {
    write_file(path(key), value);
  }
  std::optional<std::string> get(const std::string& key) override {
    const std::ifstream file(path(key));
    if (!file) return std::nullopt;
    std::ostringstream text;
    text << file.rdbuf();
    return text.str();
  }

 private:
  std::string path(const std::string& key) const { return cat(folder_, "/key-", digest(key)); }
  std::string folder_;
};

struct Script {
  std::string carrier;
  std::string trouble;
  int victim = 0;
  std::string folder;
  int rank = 0;
};

// The timeout is for the training: starting may take long on a busy machine.
std::shared_ptr<Group> join(Script& script) {
#ifdef BRIGADE_HAS_MPI
  if (script.carrier == "mpi") {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &script.rank);
  }
#endif
  auto group = std::make_shared<Group>("world", script.rank, first_ranks(ranks), Timeout{});
  Membership patient = group->members;
  patient.wait_policy.timeout = 60s;
  group->rendezvous = store_rendezvous(std::make_shared<FileStore>(script.folder), patient);
#ifdef BRIGADE_HAS_MPI
  if (script.carrier == "mpi") {
    group->environment.transport = TransportChoice::mpi;
    const auto context = std::make_shared<mpi::Context>(MPI_COMM_WORLD, patient);
    group->rendezvous = context->rendezvous(patient);
    group->connect_mpi = context->connector();
  }
#endif
  return group;
}

// Before the victim's gradient of tensor `next` in step 3.
void misbehave(const Script& script, std::size_t next) {
  const std::string& trouble = script.trouble;
  if (next == 2) write_file(script.folder + "/struck", "");
  if (next == 2 && trouble == "outside") std::this_thread::sleep_for(10min);
  if (next == 2 && trouble == "exits") std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  if (next != 1) return;
  if (trouble == "killed") std::raise(SIGKILL);
  if (trouble == "stopped") std::raise(SIGSTOP);
  if (trouble == "inside") std::this_thread::sleep_for(10min);
  if (trouble == "raises") throw std::runtime_error("a bug in the model");
#ifdef BRIGADE_HAS_CUDA
  if (trouble == "gpu") new simulation::Troubled({.nccl_rank = script.rank, .stuck = true});
#endif
}

void train(const Script& script, const std::shared_ptr<Group>& group) {
  const DeviceId place = script.carrier == "nccl" ? DeviceId::cuda(script.rank) : DeviceId{};
  std::vector<TensorEntry> tensors;
  for (const char* name : {"first", "middle", "last"}) {
    tensors.push_back({{name, count, DType::fp32, place}});
  }
  BucketReducer reducer(std::make_shared<Channel>(group), tensors, {.bucket_tensors = 1});
  Channel other(group);
  Device& device = reducer.slot(0).bucket->device();
  const auto gradient = device.allocate(count * sizeof(float));
  for (int step = 1; step <= 3; ++step) {
    std::vector<float> values(count, static_cast<float>(script.rank + step));
    device.copy(nullptr, gradient.get(), values.data(), count * sizeof(float));
    device.record(nullptr)->synchronize();
    const bool struck = step == 3 && script.rank == script.victim;
    const bool mismatched = struck && script.trouble == "mismatched";
    if (struck) misbehave(script, 2);
    if (struck && script.trouble == "deadlocked") other.all_gather("");
    Round round(reducer, {.divisor = mismatched ? std::optional(1) : std::nullopt});
    for (std::size_t tensor = 3; tensor-- > 0;) {
      if (struck && tensor < 2) misbehave(script, tensor);
      round.ready(tensor, {gradient.get(), count});
    }
    const RoundResult result = round.finish([](DeviceId) { return nullptr; });
    for (std::size_t tensor = 0; tensor < 3; ++tensor) {
      device.copy(nullptr, values.data(), result.layout->slot(tensor).address(),
                  count * sizeof(float));
#ifdef BRIGADE_HAS_CUDA
      cudaStreamSynchronize(nullptr);  // as before a checkpoint: brigade has no say in this wait
#endif
      if (values != std::vector(count, static_cast<float>(1 + step))) {
        throw std::logic_error("a wrong gradient was handed out");
      }
    }
  }
}

std::string outcome(const Script& script, const std::shared_ptr<Group>& group) {
  try {
    train(script, group);
    return "finished";
  } catch (const TimeoutError& error) {
    return cat("TimeoutError: ", error.what());
  } catch (const PeerError& error) {
    return cat("PeerError: ", error.what());
  } catch (const MismatchError& error) {
    return cat("MismatchError: ", error.what());
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace
}  // namespace brigade::test

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  using namespace brigade::test;
  const std::vector<std::string> words(argv, argv + argc);
  Script script{words.at(1), words.at(2), std::stoi(words.at(3)), words.at(4),
                argc > 5 ? std::stoi(words[5]) : 0};
  const auto group = join(script);
#ifdef BRIGADE_HAS_CUDA
  cudaSetDevice(script.rank);
#endif
  write_file(brigade::cat(script.folder, "/outcome-", script.rank), outcome(script, group));
  // A launcher would take an exit for a reason to end the others, so the test ends them all.
  std::this_thread::sleep_for(10min);
}
