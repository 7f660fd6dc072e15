// brigade's kernels, in place of launch.cu and update.cu. Each launch says what it touches, and
// queues the threads' own code in loops. Additions stand in for CUB's reductions.
#include <atomic>
#include <span>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/update_threads.h"
#include "simulation/machine.h"

namespace brigade::cuda {
namespace {

using simulation::Launch;
using simulation::Locked;

bool is_bad(const Locked& machine, const char* kernel) {
  const simulation::Trouble& trouble = machine->trouble;
  return trouble.gpu_with_bad_arithmetic == machine->gpu() && trouble.bad_kernel == kernel;
}

template <class In, bool kMeasured, unsigned kCapacity>
void run(const Cast<kCapacity>& work) {
  for (unsigned block = work.first_block[work.size]; block-- > 0;) {
    auto total = Tally<Real<In>>::empty();
    for (unsigned thread = 0; thread < kThreads; ++thread) {
      total = total + cast_thread<In, kMeasured>(work, block, thread);
    }
    if (kMeasured) work.partials[block] = total.statistics();
  }
  for (unsigned segment = 0; kMeasured && segment < work.size; ++segment) {
    Statistics total;
    const unsigned blocks = work.first_block[segment + 1] - work.first_block[segment];
    for (unsigned thread = 0; thread < lesser(blocks + 1, kThreads); ++thread) {  // the rest idle
      total.merge(merge_thread(work, segment, thread));
    }
    work.results[segment] = total;
  }
}

template <class R, bool kMeasured>
void run(const Updates& work) {
  for (unsigned block = work.first_block[work.size]; block-- > 0;) {
    BlockFigures figures{};
    const auto count = [&](int bin) { ++figures.bins[bin]; };
    const auto mine = assignment_of(work, block);
    for (unsigned index = 0; index < lesser(mine.end - mine.begin, kThreads); ++index) {
      UpdateThread<R, kMeasured, decltype(count)> thread(work, block, index, count);
      thread.run();
      for (unsigned kind = 0; kMeasured && kind < BlockFigures::kKinds; ++kind) {
        figures.of[kind].merge(thread.tallies[kind].statistics());
      }
    }
    if (kMeasured) work.figures[block] = figures;
  }
}

}  // namespace

template <unsigned kCapacity>
cudaError_t launch(cudaStream_t stream, const Cast<kCapacity>& given) {
  Locked machine;
  ++machine->counts().casts;
  Cast<kCapacity> work = given;
  Launch kernel(machine, work.destination == nullptr ? "brigade's measure"
                         : work.zero_gaps            ? "brigade's pack"
                                                     : "brigade's mean");
  const std::size_t size = size_of(work.destination_type);
  for (unsigned index = 0; index < work.size; ++index) {
    Segment& segment = work.segments[index];
    segment.source = kernel.reads(segment.source, segment.count * size_of(work.source_type));
    if (work.destination == nullptr) continue;
    char* destination = static_cast<char*>(work.destination) + segment.offset * size;
    const bool unchanged = given.segments[index].source == destination && work.divisor.value == 1;
    const std::size_t kept = unchanged ? segment.count : 0;
    kernel.writes(destination + kept * size, (extent(work, index) - kept) * size);
  }
  work.destination = kernel.writes(work.destination, 0);
  work.eps_factor = kernel.reads(work.eps_factor, sizeof(float));
  if (work.measure != Measure::nothing) {
    work.partials = kernel.writes(work.partials, work.first_block[work.size] * sizeof(Statistics));
    work.results = kernel.writes(work.results, work.size * sizeof(Statistics));
  }
  return kernel.queue(stream, [work] {
    with_type(work.source_type, [&]<class In>(In) {
      work.measure == Measure::nothing ? run<In, false>(work) : run<In, true>(work);
    });
    return true;
  });
}
template cudaError_t launch(cudaStream_t, const Cast<kFewSegments>&);
template cudaError_t launch(cudaStream_t, const Cast<kManySegments>&);

cudaError_t launch(cudaStream_t stream, const Sum& given, unsigned blocks) {
  Locked machine;
  Launch kernel(machine, "brigade's sum");
  Sum work = given;
  const std::size_t bytes = work.count * size_of(work.type);
  std::vector<const char*> inputs;
  for (std::uint32_t term = 0; term < work.terms; ++term) {
    inputs.push_back(
        kernel.reads(static_cast<const char*>(work.inputs) + term * work.stride, bytes));
  }
  work.inputs = inputs[0];
  if (work.terms > 1) work.stride = inputs[1] - inputs[0];  // two may be in different allocations
  work.output = kernel.writes(work.output, bytes);
  return kernel.queue(stream, [work, blocks, bad = is_bad(machine, "sum")] {
    const std::uint64_t threads = std::uint64_t{blocks} * kThreads;
    with_type(work.type, [&]<class T>(T) {
      for (std::uint64_t thread = 0; thread < threads; ++thread) {
        sum_thread<T>(work, thread, threads);
      }
    });
    if (bad) static_cast<char*>(work.output)[100] ^= 1;
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const DeriveJob& given, unsigned blocks) {
  Locked machine;
  Launch kernel(machine, "brigade's derive");
  DeriveJob job = given;
  Moments& moments = job.moments;
  const std::size_t count = moments.count;
  const std::size_t derived =
      count * (moments.type == DType::fp64 ? sizeof(double) : sizeof(float));
  moments.exp_avg = kernel.reads(moments.exp_avg, count * size_of(moments.type));
  moments.exp_avg_sq = kernel.reads(moments.exp_avg_sq, count * size_of(moments.type));
  moments.gradient = kernel.reads(moments.gradient, count * size_of(moments.gradient_type));
  job.updates = kernel.writes(job.updates, derived);
  job.ratios = kernel.writes(job.ratios, derived);
  job.directions = kernel.writes(job.directions, moments.gradient != nullptr ? derived : 0);
  job.histograms = kernel.writes(job.histograms, sizeof(std::uint64_t) * 2 * kBins);
  return kernel.queue(stream, [job, blocks] {
    if (blocks > 0) derive_all(job);
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const Spoil& given) {
  Locked machine;
  Launch kernel(machine, "brigade's spoil");
  const Spoil work{kernel.reads(given.flag, sizeof *given.flag),
                   kernel.writes(given.data, given.bytes), given.bytes};
  return kernel.queue(stream, [work] {
    const std::uint32_t flag = std::atomic_ref(*const_cast<std::uint32_t*>(work.flag));
    for (unsigned thread = 0; thread < kThreads; ++thread) {
      spoil_thread({&flag, work.data, work.bytes}, thread);
    }
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const Updates& given) {
  Locked machine;
  Launch kernel(machine, "brigade's update");
  Updates work = given;
  for (Update& item : std::span(work.items, work.size)) {
    item.gradient = kernel.reads(item.gradient, item.count * size_of(item.gradient_type));
    item.master = kernel.writes(item.master, item.count * sizeof(float));
    for (void** weights : {&item.weights, &item.copy}) {
      *weights = kernel.writes(*weights, item.count * size_of(item.type));
    }
    for (void** moment : {&item.first, &item.second, &item.largest}) {
      *moment = kernel.writes(*moment, item.count * size_of(item.state_type));
    }
  }
  work.figures = kernel.writes(work.figures, work.first_block[work.size] * sizeof(BlockFigures));
  return kernel.queue(stream, [work, bad = is_bad(machine, "update")] {
    with_type(work.items[0].type, [&]<class T>(T) {
      work.figures == nullptr ? run<Real<T>, false>(work) : run<Real<T>, true>(work);
    });
    if (bad) static_cast<char*>(work.items[0].weights)[1] ^= 0x40;
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const Checksums& given) {
  Locked machine;
  Launch kernel(machine, "brigade's checksum");
  Checksums work = given;
  for (Sample& item : std::span(work.items, work.size)) {
    const std::size_t end = item.count > 0 ? item.first + (item.count - 1) * item.stride + 1 : 0;
    item.data = kernel.reads(item.data, end * size_of(item.type));
  }
  work.sums = kernel.writes(work.sums, work.first_block[work.size] * sizeof *work.sums);
  return kernel.queue(stream, [work, bad = is_bad(machine, "checksum")] {
    for (unsigned block = 0; block < work.first_block[work.size]; ++block) {
      work.sums[block] = bad ? 1 : 0;
      for (unsigned thread = 0; thread < kThreads; ++thread) {
        work.sums[block] += checksum_thread(work, block, thread);
      }
    }
    return true;
  });
}

}  // namespace brigade::cuda
