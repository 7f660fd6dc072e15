// brigade-gpu-bench [REPEATS]: pack and mean on ResNet-50's gradients, beside the card's own copy.
#include <brigade/error.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#include "core/text.h"
#include "device/cuda/device.h"
#include "kernels/cpu/kernels.h"

namespace brigade::bench {
namespace {

using Bytes = std::vector<std::byte>;

// 161 tensors of 25,557,032 elements.
std::vector<std::size_t> resnet50() {
  std::vector<std::size_t> counts;
  const auto layer = [&](std::size_t in, std::size_t out, std::size_t side) {
    // With its BatchNorm.
    for (const std::size_t count : {in * out * side * side, out, out}) counts.push_back(count);
  };
  layer(3, 64, 7);
  std::size_t in = 64;
  std::size_t width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      layer(in, width, 1);
      layer(width, width, 3);
      layer(width, 4 * width, 1);
      if (block == 0) layer(in, 4 * width, 1);
      in = 4 * width;
    }
    width *= 2;
  }
  counts.insert(counts.end(), {in * 1000, 1000});
  return counts;
}

class Model {
 public:
  Model(Device& gpu, DType type) : gpu_(gpu), type_(type), stream_(gpu.make_stream()) {
    const std::size_t alignment = gpu.alignment() / size_of(type);
    std::vector<float> values;
    for (const std::size_t count : resnet50()) {
      spans_.push_back({nullptr, values.size(), count});
      for (std::size_t i = 0; i < count; ++i) values.push_back(static_cast<float>(i % 13) - 6.5F);
      values.resize((values.size() + alignment - 1) / alignment * alignment);
    }
    count_ = values.size();
    values_.resize(bytes());
    cpu::pack({values.data(), DType::fp32, values_.data(), type, count_});

    // Taking turns keeps each set out of the card's cache.
    for (int set = 0; set < sets; ++set) {
      gradients_.push_back(gpu.allocate(bytes()));
      buckets_.push_back(gpu.allocate(bytes()));
      gpu.copy(stream(), gradients_.back().get(), values_.data(), bytes());
    }
  }

  void copy(int set) { gpu_.copy(stream(), buckets_[set].get(), gradients_[set].get(), bytes()); }

  void pack(int set, const Readings& readings) {
    for (Span& span : spans_) span.source = gradients_[set].get() + span.offset * size_of(type_);
    gpu_.pack(stream(), {spans_, type_, buckets_[set].get(), type_, count_, 1, readings});
  }

  // In place, as in training. Changing the sign keeps the values in range for any number of turns.
  void mean(int set, const Readings& readings) {
    void* bucket = buckets_[set].get();
    gpu_.mean(stream(), {spans_, bucket, type_, bucket, type_, -1, readings});
  }

  // Of one call, over a run of them on every set.
  double seconds(const std::function<void(int)>& call, int repeats) {
    drain();
    const auto start = Clock::now();
    for (int i = 0; i < repeats * sets; ++i) call(i % sets);
    const EventPtr end = gpu_.record(stream());
    while (!end->done()) {  // a sleep would add to the time
    }
    return std::chrono::duration<double>(Clock::now() - start).count() / (repeats * sets);
  }

  void verify(const Readings& readings) {
    gpu_.zero(stream(), buckets_[0].get(), bytes());
    pack(0, readings);
    expect(values_, "pack");
    mean(0, readings);
    Bytes negated = values_;
    for (const Span& span : spans_) {
      void* slot = &negated[span.offset * size_of(type_)];
      cpu::pack({slot, type_, slot, type_, span.count, -1});
    }
    expect(negated, "mean");
  }

  std::size_t tensors() const { return spans_.size(); }
  std::size_t bytes() const { return count_ * size_of(type_); }

 private:
  static constexpr int sets = 3;

  Stream stream() const { return stream_.get(); }
  void drain() { gpu_.record(stream())->synchronize(); }

  void expect(const Bytes& expected, const char* what) {
    Bytes found(bytes());
    gpu_.copy(stream(), found.data(), buckets_[0].get(), bytes());
    drain();
    if (found != expected) throw Error(cat(what, " of ", name_of(type_), " gave a wrong result"));
  }

  Device& gpu_;
  DType type_;
  std::vector<Span> spans_;
  std::size_t count_ = 0;
  Bytes values_;
  std::vector<std::shared_ptr<std::byte>> gradients_;
  std::vector<std::shared_ptr<std::byte>> buckets_;
  std::shared_ptr<void> stream_;
};

void compare(Device& gpu, DType type, int repeats) {
  Model model(gpu, type);
  const Readings measured{gpu.allocate_statistics(model.tensors()), 1e-8};
  model.verify({});
  model.verify(measured);
  const std::vector<std::pair<const char*, std::function<void(int)>>> kernels{
      {"copy", [&](int set) { model.copy(set); }},
      {"pack", [&](int set) { model.pack(set, {}); }},
      {"mean", [&](int set) { model.mean(set, {}); }},
      {"pack + statistics", [&](int set) { model.pack(set, measured); }},
      {"mean + statistics", [&](int set) { model.mean(set, measured); }}};

  constexpr int rounds = 5;
  std::vector<std::vector<double>> times(kernels.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t k = 0; k < kernels.size(); ++k) {
      times[k].push_back(model.seconds(kernels[k].second, repeats));
    }
  }
  for (std::size_t k = 0; k < kernels.size(); ++k) {
    std::sort(times[k].begin(), times[k].end());
    const double median = times[k][rounds / 2];
    std::printf("%-5s %-18s %9.1f %9.0f %8.0f%%\n", name_of(type), kernels[k].first, median * 1e6,
                2 * static_cast<double>(model.bytes()) / median / 1e9,
                100 * times[0][rounds / 2] / median);
  }
}

}  // namespace
}  // namespace brigade::bench

int main(int argc, char** argv) {
  using namespace brigade;
  char* rest = nullptr;
  const long repeats = argc > 1 ? std::strtol(argv[1], &rest, 10) : 20;
  if (argc > 2 || repeats < 1 || repeats > 10000 || (rest != nullptr && *rest != '\0')) {
    std::fputs("usage: brigade-gpu-bench [REPEATS]    from 1 to 10000; 20 by default\n", stderr);
    return 2;
  }
  try {
    cuda::Gpu gpu(0, {std::chrono::minutes(1)});
    std::printf("ResNet-50's tensors in one bucket. GB/s counts bytes read and written.\n\n");
    std::printf("%-5s %-18s %9s %9s %9s\n", "type", "kernel", "us", "GB/s", "of copy");
    for (const DType type : {DType::fp32, DType::bf16}) {
      bench::compare(gpu, type, static_cast<int>(repeats));
    }
    return 0;
  } catch (const Error& error) {
    std::fprintf(stderr, "brigade-gpu-bench: %s\n", error.what());
    return 1;
  }
}
