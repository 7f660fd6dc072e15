#include "sweep.h"

#include <mpi.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "core/text.h"

namespace brigade::bench {
namespace {

// Several times the last cache of most machines.
constexpr std::size_t rotation_bytes = 192 << 20;
constexpr std::size_t most_buckets = 4096;
constexpr std::size_t most_tensors = 200'000;
// The peer's pipeline counts a bucket's elements in an int.
constexpr double most_bucket_bytes = 2.0 * (1 << 30);

double timed_pass(Contender& contender, Device& device) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  contender.pass();
  for (const EventPtr end = device.record(nullptr); !end->done();) {  // a sleep would be timed too
  }
  double seconds = MPI_Wtime() - start;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

}  // namespace

std::size_t parse_size(const std::string& text) {
  static const std::map<std::string, double> units{
      {"b", 1},       {"k", 1 << 10},  {"kb", 1 << 10}, {"kib", 1 << 10},
      {"", 1 << 20},  {"m", 1 << 20},  {"mb", 1 << 20}, {"mib", 1 << 20},
      {"g", 1 << 30}, {"gb", 1 << 30}, {"gib", 1 << 30}};
  std::string plain;
  for (const unsigned char c : text) {
    if (c != ' ') plain += static_cast<char>(std::tolower(c));
  }
  double number = 0;
  const auto [rest, error] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  const auto unit = units.find(rest);
  if (error != std::errc{} || unit == units.end()) {
    throw UsageError(cat('"', text, "\" is not a size. Write it as 25, 25MiB, 0.5 or 64KiB."));
  }
  const double bytes = number * unit->second;
  if (!(bytes >= 1 && bytes <= most_bucket_bytes)) {
    throw UsageError(cat("a bucket size must be between 1 B and 2 GiB, not ", text, "."));
  }
  return static_cast<std::size_t>(std::llround(bytes));
}

Workload::Shape shape_for(std::size_t bucket_bytes, const SweepOptions& options) {
  const std::size_t elements = std::max<std::size_t>(bucket_bytes / size_of(options.type), 1);
  const std::size_t tensors = std::min(options.tensors, elements);
  const std::size_t buckets =
      std::min({rotation_bytes / bucket_bytes, most_buckets, most_tensors / tensors});
  return {std::max<std::size_t>(buckets, 2), tensors, elements / tensors, options.type};
}

std::vector<Timing> measure(const Communicator& communicator, Device& device, Workload::Shape shape,
                            const SweepOptions& options) {
  const int rounds = options.rounds;
  Workload workload(device, shape, communicator.rank(), communicator.size());
  const auto contenders = make_contenders(communicator, workload, options.extras);
  std::vector<std::vector<double>> seconds(contenders.size());
  std::vector<std::size_t> order(contenders.size());
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand random(1);  // the same order on every rank

  constexpr int warm_up = 2;
  for (int round = -warm_up; round < rounds; ++round) {
    const bool checked = round == -1 || round == rounds - 1;
    if (checked) workload.refill();
    std::shuffle(order.begin(), order.end(), random);
    for (const std::size_t index : order) {
      const double time = timed_pass(*contenders[index], device);
      if (round >= 0) seconds[index].push_back(time / static_cast<double>(shape.buckets));
    }
    for (const auto& contender : contenders) {
      try {
        if (checked) contender->verify();
      } catch (const Error& error) {
        throw Error(cat(contender->name(), " gave a wrong result: ", error.what()));
      }
    }
  }

  std::vector<Timing> timings;
  for (std::size_t index = 0; index < contenders.size(); ++index) {
    auto& times = seconds[index];
    std::sort(times.begin(), times.end());
    const std::size_t n = times.size();
    timings.push_back({contenders[index]->name(), times[n / 4], times[n / 2], times[n * 3 / 4]});
  }
  return timings;
}

}  // namespace brigade::bench
