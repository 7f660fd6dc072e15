#include "replay.h"

#include <mpi.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "bucket/cost.h"
#include "bucket/precision.h"
#include "core/text.h"
#include "core/wait.h"
#include "kernels/cpu/kernels.h"

namespace brigade::bench {
namespace {

using Seconds = std::chrono::duration<double>;

// Small whole numbers, to which even ranks add one and from which odd ranks take one. Their mean is
// exact in any order and every type.
class Gradients {
 public:
  Gradients(Device& device, const Profile& profile, int rank, int ranks)
      : device_(device),
        tensors_(profile.tensors),
        offset_(ranks % 2 == 1 && rank == ranks - 1 ? 0 : 1 - 2 * (rank % 2)) {
    for (const TensorSpec& tensor : tensors_) {
      memory_.push_back(device.allocate(tensor.count * size_of(tensor.type)));
    }
    refill();
  }

  Gradient operator[](std::size_t index) const {
    return {memory_[index].get(), tensors_[index].count, tensors_[index].type};
  }

  // New values, so that no earlier result can pass for a later one.
  void refill() {
    ++generation_;
    for_each_run(offset_, [&](std::size_t index, std::size_t at, std::span<const std::byte> run) {
      device_.copy(nullptr, memory_[index].get() + at, run.data(), run.size());
      device_.record(nullptr)->synchronize();
    });
  }

  void verify(const Reducer& reducer) const {
    std::vector<std::byte> actual;
    for_each_run(0, [&](std::size_t index, std::size_t at, std::span<const std::byte> run) {
      actual.resize(run.size());
      device_.copy(nullptr, actual.data(), static_cast<std::byte*>(reducer.result(index)) + at,
                   run.size());
      device_.record(nullptr)->synchronize();
      if (std::memcmp(actual.data(), run.data(), run.size()) == 0) return;
      throw Error(cat("the mean of ", tensors_[index].name, " is wrong."));
    });
  }

 private:
  static constexpr std::size_t period = 7;
  static constexpr std::size_t run_elements = period << 14;

  // Visits each tensor's values a run at a time, with the run's place in bytes.
  template <class Visit>
  void for_each_run(int offset, const Visit& visit) const {
    std::vector<float> values(run_elements + period);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(static_cast<int>(i % period) - 3 + offset);
    }
    std::map<DType, std::vector<std::byte>> patterns;
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      const TensorSpec& tensor = tensors_[index];
      const std::size_t width = size_of(tensor.type);
      const auto [pattern, is_new] = patterns.try_emplace(tensor.type, values.size() * width);
      if (is_new) {
        cpu::pack({values.data(), DType::fp32, pattern->second.data(), tensor.type, values.size()});
      }
      const std::byte* first = &pattern->second[(index + generation_) % period * width];
      for (std::size_t at = 0; at < tensor.count; at += run_elements) {
        visit(index, at * width, {first, std::min(run_elements, tensor.count - at) * width});
      }
    }
  }

  Device& device_;
  const std::vector<TensorSpec>& tensors_;
  int offset_;
  std::size_t generation_ = 0;
  std::vector<std::shared_ptr<std::byte>> memory_;
};

// MPI's own wait would spin, on a core that a slower rank may need.
double slowest(double seconds) {
  MPI_Request request{};
  MPI_Iallreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return seconds;
}

Quartiles quartiles(std::vector<double> times) {
  std::ranges::sort(times);
  const std::size_t n = times.size();
  return {times[n / 4], times[n / 2], times[n * 3 / 4]};
}

std::vector<Load> loads_of(const Profile& profile, const Options& options) {
  std::vector<TensorEntry> entries;
  entries.reserve(profile.tensors.size());
  for (const TensorSpec& tensor : profile.tensors) entries.push_back({tensor});
  assign_wire_types(entries, options);
  std::vector<Load> loads(entries.size());
  for (std::size_t i = 0; i < loads.size(); ++i) {
    loads[i] = {profile.ready[i], entries[i].codec->bytes(entries[i].count)};
  }
  return loads;
}

double predict(const Reducer& reducer, std::span<const Load> loads, double backward,
               const TransportCost& cost) {
  std::vector<Load> buckets;
  for (const auto& indices : reducer.buckets()) {
    Load& bucket = buckets.emplace_back();
    for (const std::size_t i : indices) {
      bucket = {std::max(bucket.ready, loads[i].ready), bucket.bytes + loads[i].bytes};
    }
  }
  return predict_step(buckets, backward, cost);
}

}  // namespace

// The gradients, a copy for each size and the automatic cuts, and one more while a plan changes.
std::size_t replay_bytes(const Profile& profile, const ReplayOptions& options) {
  return profile.bytes() * (options.sizes.size() + 3);
}

Replay replay(const Communicator& communicator, Device& device, const Profile& profile,
              const ReplayOptions& options) {
  constexpr int tuning_passes = 4;
  const int transfers = std::min(options.rounds, 1 + options.rounds / 3);
  const auto count = static_cast<int>(options.sizes.size()) + 1;
  const int total = tuning_passes - 1 + count * (2 + options.rounds + transfers);
  const auto order = profile.order();
  Gradients gradients(device, profile, communicator.rank(), communicator.size());

  // Whatever time a call to the reducer takes holds up the rest of backward, as it does in a hook.
  int passes = 0;
  const auto pass = [&](Reducer& reducer, bool with_backward) {
    slowest(0);
    const auto start = Clock::now();
    Seconds held{0};
    for (const std::size_t index : order) {
      const auto due = start + held + Seconds(with_backward ? profile.ready[index] : 0);
      if (!options.busy) std::this_thread::sleep_until(due);
      while (Clock::now() < due) {
      }
      const auto before = Clock::now();
      reducer.ready(index, gradients[index]);
      held += Clock::now() - before;
    }
    reducer.finish();
    device.record(nullptr)->synchronize();
    const double seconds = slowest(Seconds(Clock::now() - start).count());
    options.progress(++passes, total);
    return seconds;
  };

  Replay outcome;
  std::vector<Reducer> reducers;
  for (int i = 0; i < count; ++i) {
    const auto size = i + 1 < count ? std::optional(options.sizes[i]) : std::nullopt;
    outcome.results.emplace_back().size = size;
    Reducer& reducer = reducers.emplace_back(
        communicator, profile.tensors,
        Options{.bucket_bytes = size, .bucket_auto = !size, .wire_dtype = options.wire});
    for (int n = 0; n < (size ? 1 : tuning_passes); ++n) pass(reducer, n > 0);
    pass(reducer, false);  // brings in the pages of the final plan
  }

  std::vector<std::vector<double>> steps(count);
  std::vector<std::vector<double>> bare(count);
  std::vector<int> turns(count);
  std::iota(turns.begin(), turns.end(), 0);
  std::minstd_rand random(1);  // the same order on every rank
  for (int round = 0; round < options.rounds; ++round) {
    const bool checked = round == 0 || round == options.rounds - 1;
    if (checked) gradients.refill();
    std::shuffle(turns.begin(), turns.end(), random);
    for (const int i : turns) {
      steps[i].push_back(pass(reducers[i], true));
      if (checked) gradients.verify(reducers[i]);
      if (round < transfers) bare[i].push_back(pass(reducers[i], false));
    }
  }

  const auto loads = loads_of(profile, {.wire_dtype = options.wire});
  for (const Load& load : loads) outcome.wire_bytes += load.bytes;
  outcome.cost = reducers.back().plan().estimate.value().cost;
  for (int i = 0; i < count; ++i) {
    outcome.results[i] = {outcome.results[i].size, reducers[i].buckets().size(),
                          quartiles(steps[i]), quartiles(bare[i]),
                          predict(reducers[i], loads, profile.backward(), outcome.cost)};
  }
  return outcome;
}

}  // namespace brigade::bench
