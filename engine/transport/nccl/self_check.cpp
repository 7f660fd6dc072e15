#include "transport/nccl/self_check.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <tuple>
#include <vector>

#include "device/cuda/host_copier.h"
#include "device/cuda/runtime.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"

namespace brigade::nccl {
namespace {

using Bytes = std::vector<std::byte>;
using Values = std::vector<float>;

constexpr std::array types{DType::fp32, DType::fp64, DType::fp16, DType::bf16};
constexpr std::size_t short_length = 256;
constexpr std::size_t area_bytes = 2 * cuda::kTileBytes + 4096;  // for a long one, widened
constexpr double eps = 0.75;

// Small whole numbers, so that sums are exact in every type and in any order.
float value_at(std::size_t at, std::size_t seed) {
  return static_cast<float>((at + seed) * 7 % 13) - 6;
}

Bytes convert(const Values& values, DType type, double divisor = 1) {
  Bytes bytes(values.size() * size_of(type));
  cpu::pack({values.data(), DType::fp32, bytes.data(), type, values.size(), divisor});
  return bytes;
}

class Check {
 public:
  Check(Transport& transport, cuda::Gpu& gpu, const Membership& members)
      : transport_(transport),
        device_(gpu),
        members_(members),
        memory_(device_.allocate(3 * area_bytes)),
        copier_(gpu, area_bytes) {}

  // Packs about `length` elements into the next type, and takes the mean back again.
  void casts(DType type, std::size_t length, std::size_t tensors, bool measured) {
    const auto wire = static_cast<DType>((static_cast<std::size_t>(type) + 1) % types.size());
    const Values source = pattern(length, 0);
    upload(area(0), convert(source, type));
    upload(area(1), convert(pattern(length, 1), wire));  // for the gaps to overwrite
    device_.zero(stream(), area(2), length * size_of(type));

    // A long aligned tensor, one that is not aligned, an absent one, empty ones, and a short one.
    const std::size_t rest = length - 128;
    std::vector<Span> spans{
        {area(0), 0, rest - 3}, {area(0) + size_of(type), rest, 61}, {nullptr, rest + 65, 7}};
    spans.resize(tensors - 1, {area(0), rest + 80, 0});
    spans.push_back({area(0) + 16, rest + 81, 35});
    Values packed(length);
    for (const Span& span : spans) {
      if (span.source == nullptr) continue;
      const auto first = (static_cast<const std::byte*>(span.source) - area(0)) / size_of(type);
      std::copy_n(&source[first], span.count, &packed[span.offset]);
    }

    const Readings before = readings(measured ? tensors : 0);
    const Readings after = readings(measured ? tensors : 0);
    device_.pack(stream(), {spans, type, area(1), wire, length, 0.25, before});
    device_.mean(stream(), {spans, area(1), wire, area(2), type, 4, after});
    expect("pack", wire, area(1), convert(packed, wire, 0.25));
    expect("mean", type, area(2), convert(packed, type));
    if (!measured) return;
    expect_statistics(before, spans, packed, type);
    expect_statistics(after, spans, packed, type);
  }

  void sum(DType type) {
    constexpr std::size_t length = short_length;
    Values total = pattern(length, 0);
    for (std::size_t at = 0; at < length; ++at) total[at] += value_at(at, 1);
    total.resize(length - 3);
    upload(area(0), convert(pattern(length, 0), type));
    upload(area(1), convert(pattern(length, 1), type));
    device_.sum(stream(), {{area(0), area(1)}, area(0), type, total.size(), 2});
    expect("sum", type, area(0), convert(total, type, 2));
  }

  // Adam's update, with second moments of 4, is half of the first moment.
  void derive(DType type) {
    constexpr std::size_t count = short_length - 3;
    upload(area(0), convert(pattern(count, 0), type));
    upload(area(1), convert(Values(count, 4), type));
    std::byte* bins = area(2) + area_bytes / 2;
    device_.zero(stream(), bins, area_bytes / 2);
    device_.derive(stream(), {{area(0), area(1), type, nullptr, type, count},
                              area(2),
                              area(2) + area_bytes / 4,
                              nullptr,
                              reinterpret_cast<std::uint64_t*>(bins)});
    expect("Adam update", type, area(2), convert(pattern(count, 0), type, 2));
  }

  // A step of Adam with no memory and no epsilon moves each weight by the rate, against the sign of
  // its gradient. A gradient that is a power of two makes that exact, however a card divides.
  void update(DType type, bool measured) {
    constexpr std::size_t count = short_length - 3;
    const std::size_t bytes = short_length * sizeof(double);
    const Values weights = pattern(count, 0);
    Values gradient(count);
    Values expected(count);
    for (std::size_t at = 0; at < count; ++at) {
      gradient[at] = value_at(at, 1) > 0 ? 2 : -4;
      expected[at] = weights[at] - (gradient[at] > 0 ? 0.5F : -0.5F);
    }
    upload(area(0), convert(weights, type));
    upload(area(1), convert(gradient, type));
    device_.zero(stream(), area(2), 3 * bytes);
    const Update job{.formula = Formula::adam,
                     .type = type,
                     .gradient_type = type,
                     .state_type = type,
                     .count = count,
                     .weights = area(0),
                     .gradient = area(1),
                     .first = area(2),
                     .second = area(2) + bytes,
                     .copy = area(2) + 2 * bytes,
                     .terms = {.rate = 0.5, .first_gain = 1, .second_gain = 1, .adam = {1, 1, 0}}};
    auto* figures = measured ? reinterpret_cast<cuda::BlockFigures*>(area(2) + 3 * bytes) : nullptr;
    launch([&] { return cuda::update(cuda::native(stream()), {&job, 1}, figures, eps); });
    expect("optimizer's update", type, job.weights, convert(expected, type));
    expect("optimizer's copy", type, job.copy, convert(expected, type));
    expect("optimizer's first moment", type, job.first, convert(gradient, type));
  }

  void checksum(DType type) {
    const Bytes values = convert(pattern(short_length, 0), type);
    upload(area(0), values);
    const Sample sample{area(0), type, short_length / 3, 1, 3};
    auto* sum = reinterpret_cast<std::uint64_t*>(area(1));
    launch([&] { return cuda::checksums(cuda::native(stream()), {&sample, 1}, sum); });
    const std::uint64_t right = brigade::checksum({values.data(), type, 0, 1, 3}, 0, sample.count);
    const auto* expected = reinterpret_cast<const std::byte*>(&right);
    expect("checksum", type, sum, {expected, expected + sizeof right});
  }

  // The optimizer's new weights travel this way.
  void all_gather() {
    constexpr std::size_t count = 5;
    const std::size_t ranks = members_.size();
    const auto blocks = device_.allocate(ranks * count * sizeof(float));
    Values all(ranks * count);
    std::iota(all.begin(), all.end(), 1.0F);
    const auto mine = all.begin() + static_cast<std::ptrdiff_t>(members_.rank * count);
    upload(blocks.get() + members_.rank * count * sizeof(float),
           convert({mine, mine + count}, DType::fp32));
    Arrays arrays = Arrays::all_gather(blocks.get(), count * sizeof(float), members_);
    arrays.pre = device_.record(stream());
    transport_.run({OpKind::allgather, arrays.count}, arrays)->synchronize();
    expect("all-gather", DType::fp32, blocks.get(), convert(all, DType::fp32));
  }

  // Each element is non-zero on 16 ranks at most, which keeps its sum exact in a job of any size.
  void allreduce(DType type, BucketMemory& bucket) {
    const auto ranks = static_cast<std::size_t>(members_.size());
    const std::size_t turns = (ranks + 15) / 16;
    Values mine(short_length - 5);
    Values total(mine.size());
    for (std::size_t at = 0; at < mine.size(); ++at) {
      for (std::size_t rank = at % turns; rank < ranks; rank += turns) {
        total[at] += value_at(at, rank);
        if (static_cast<int>(rank) == members_.rank) mine[at] = value_at(at, rank);
      }
    }
    upload(area(0) + size_of(type), convert(mine, type));
    reduce({.memory = &bucket,
            .spans = {{area(0) + size_of(type), 0, mine.size()}},
            .type = type,
            .divisor = 2,
            .local = readings(1)});
    expect("allreduce", type, bucket.block().get(), convert(total, type, 2));
  }

  // NCCL chooses its algorithm by size, and connects each as it is first used. That waits for the
  // peers and takes memory, so it had better happen here than in a backward.
  void large_allreduce(std::size_t count, BucketMemory& bucket) {
    std::byte* data = bucket.block().get();
    upload(data, convert({static_cast<float>(members_.rank + 1)}, DType::fp32));
    for (std::size_t done = sizeof(float), bytes = count * done; done < bytes; done *= 2) {
      device_.copy(stream(), data + done, data, std::min(done, bytes - done));
    }
    const Readings result = readings(1);
    reduce(
        {.memory = &bucket, .spans = {{data, 0, count}}, .type = DType::fp32, .reduced = result});
    const double sum = 0.5 * members_.size() * (members_.size() + 1);
    const Statistics& found = *result.table;
    const double error = std::max(found.max - sum, sum - found.min);  // rounding, in a huge job
    if (!failure_.empty() || (found.nans == 0 && error <= 1e-4 * sum)) return;
    failure_ = cat("the allreduce of ", count, " x fp32 is wrong");
  }

  // A rank goes on after a wrong answer, because its peers wait for it in the allreduces.
  const std::string& failure() const { return failure_; }

 private:
  Stream stream() const { return copier_.stream(); }
  std::byte* area(std::size_t index) const { return memory_.get() + index * area_bytes; }

  static Values pattern(std::size_t length, std::size_t seed) {
    Values values(length);
    for (std::size_t at = 0; at < length; ++at) values[at] = value_at(at, seed);
    return values;
  }

  void reduce(Reduction job) {
    job.accumulate = Accumulate::native;
    job.pre = {device_.record(stream())};
    transport_.run(job.header(), job)->synchronize();
  }

  template <class Call>
  void launch(const Call& call) {
    const cuda::Current current(device_.id().index);
    cuda::check(call(), device_.id().index, "launch a kernel");
  }

  Readings readings(std::size_t count) {
    return {count > 0 ? device_.allocate_statistics(count) : nullptr, eps};
  }

  void upload(void* destination, const Bytes& bytes) {
    copier_.upload(destination, bytes.data(), bytes.size());
  }

  void expect(const char* what, DType type, const void* actual, const Bytes& expected) {
    Bytes found(expected.size());
    copier_.download(found.data(), actual, found.size());
    if (!failure_.empty() || std::memcmp(found.data(), expected.data(), found.size()) == 0) return;
    const auto at = std::mismatch(found.begin(), found.end(), expected.begin()).first;
    failure_ = cat("the ", what, " of ", name_of(type), " is wrong at element ",
                   (at - found.begin()) / size_of(type));
  }

  void expect_statistics(const Readings& actual, const std::vector<Span>& spans,
                         const Values& values, DType type) {
    const auto fields = [](const Statistics& s) {
      return std::tie(s.min, s.max, s.sum, s.sum_of_squares, s.count, s.zeros, s.nans, s.infs);
    };
    for (std::size_t i = 0; i < spans.size() && failure_.empty(); ++i) {
      Statistics expected;
      cpu::measure(&values[spans[i].offset], DType::fp32, spans[i].count, {&expected, eps});
      if (fields(actual.table.get()[i]) == fields(expected)) continue;
      failure_ = cat("the statistics of ", spans[i].count, " x ", name_of(type), " are wrong");
    }
  }

  Transport& transport_;
  Device& device_;
  const Membership& members_;
  std::shared_ptr<std::byte> memory_;
  cuda::HostCopier copier_;
  std::string failure_;
};

}  // namespace

std::string self_check(Transport& transport, cuda::Gpu& gpu, const Group& group,
                       std::size_t largest) {
  // By 64 MiB, NCCL has come to its algorithm for the largest sizes.
  const std::size_t most =
      std::bit_ceil(std::min(largest, 4 * group.scratch_bytes)) / sizeof(float);
  const BucketShape shape{std::max(short_length, most / 2), 1, DType::fp64};
  const auto buckets = transport.allocate({&shape, 1});
  Check check(transport, gpu, group.members);
  for (const DType type : types) {
    // Each of the four is a kernel of its own.
    check.casts(type, short_length, 9, false);
    check.casts(type, short_length, cuda::kFewSegments + 1, false);
    check.casts(type, short_length, cuda::kFewSegments + 1, true);
    check.casts(type, cuda::kTileBytes / size_of(type) + short_length, 9, true);
    check.sum(type);
    if (size_of(type) > 2) check.derive(type);
    for (const bool measured : {false, true}) check.update(type, measured);
    check.checksum(type);
  }
  check.all_gather();
  for (const DType type : types) check.allreduce(type, *buckets[0]);
  for (std::size_t count = most; group.members.size() > 1 && count > short_length; count /= 2) {
    check.large_allreduce(count, *buckets[0]);
  }
  return check.failure();
}

}  // namespace brigade::nccl
