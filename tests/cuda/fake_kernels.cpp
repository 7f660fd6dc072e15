// Each kernel as loops over its blocks and threads. Additions stand in for CUB's reductions.
#include <atomic>

#include "cuda/fake_machine.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/update_threads.h"

namespace brigade::cuda {
namespace {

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
cudaError_t launch(cudaStream_t stream, const Cast<kCapacity>& work) {
  ++fake::Locked()->counts().casts;
  return fake::Locked()->launch("kernels", stream, [work] {
    with_type(work.source_type, [&]<class In>(In) {
      work.measure == Measure::nothing ? run<In, false>(work) : run<In, true>(work);
    });
    return true;
  });
}
template cudaError_t launch(cudaStream_t, const Cast<kFewSegments>&);
template cudaError_t launch(cudaStream_t, const Cast<kManySegments>&);

cudaError_t launch(cudaStream_t stream, const Sum& work, unsigned blocks) {
  const fake::Locked machine;
  const bool bad = machine->trouble.gpu_with_bad_arithmetic == machine->gpu();
  return machine->launch("kernels", stream, [=] {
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

cudaError_t launch(cudaStream_t stream, const DeriveJob& job, unsigned blocks) {
  return fake::Locked()->launch("kernels", stream, [=] {
    if (blocks > 0) derive_all(job);
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const Spoil& work) {
  return fake::Locked()->launch("kernels", stream, [work] {
    const std::uint32_t flag = std::atomic_ref(*const_cast<std::uint32_t*>(work.flag));
    for (unsigned thread = 0; thread < kThreads; ++thread) {
      spoil_thread({&flag, work.data, work.bytes}, thread);
    }
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const Updates& work) {
  return fake::Locked()->launch("kernels", stream, [work] {
    with_type(work.items[0].type, [&]<class T>(T) {
      work.figures == nullptr ? run<Real<T>, false>(work) : run<Real<T>, true>(work);
    });
    return true;
  });
}

cudaError_t launch(cudaStream_t stream, const Checksums& work) {
  return fake::Locked()->launch("kernels", stream, [work] {
    for (unsigned block = 0; block < work.first_block[work.size]; ++block) {
      work.sums[block] = 0;
      for (unsigned thread = 0; thread < kThreads; ++thread) {
        work.sums[block] += checksum_thread(work, block, thread);
      }
    }
    return true;
  });
}

}  // namespace brigade::cuda
