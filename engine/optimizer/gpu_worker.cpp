// The optimizer's work on a GPU. The stages of a step are one buffer for an all-gather. There are
// two such buffers, so that the caller's stream updates the next pieces while the last ones travel:
//
//   caller's stream      update 0 | update 1 | copy in 0 | update 2 | copy in 1 | ...
//   transport's stream            | all-gather 0 | all-gather 1     | all-gather 2 | ...
#include <array>
#include <utility>

#include "core/process.h"
#include "device/cuda/runtime.h"
#include "device/host.h"
#include "kernels/cuda/kernels.h"
#include "optimizer/gpu_arena.h"
#include "optimizer/worker.h"

namespace brigade::optimizer {
namespace {

class GpuWorker final : public Worker {
 public:
  GpuWorker(DeviceId device, Membership alone, const GpuAllocator& gpu_allocator)
      : alone_(std::move(alone)),
        gpu_(std::make_shared<cuda::Gpu>(device.index, alone_.wait_policy, gpu_allocator)) {}

  monitor::Survey::Where where(const StepOptions& options) override {
    return {gpu_, begin(options)};
  }

  std::vector<std::uint64_t> checksums(std::span<const Sample> samples,
                                       const StepOptions& options) override {
    Stream stream = begin(options);
    std::size_t blocks = 0;
    for (const Sample& sample : samples) blocks += cuda::results_for(sample.count);
    const auto table = results<std::uint64_t>(blocks);
    launch([&] { return cuda::checksums(cuda::native(stream), samples, table.get()); });
    gpu_->record(stream)->synchronize();

    std::vector<std::uint64_t> sums;
    const std::uint64_t* next = table.get();
    for (const Sample& sample : samples) {
      std::uint64_t& sum = sums.emplace_back();
      for (auto left = cuda::results_for(sample.count); left > 0; --left) sum += *next++;
    }
    return sums;
  }

  std::shared_ptr<Arena> allocate(std::size_t bytes, Channel* neighbours) override {
    constexpr std::size_t header = sizeof(Arena::Header);
    auto views = neighbours != nullptr ? share_memory(*neighbours, header + bytes)
                                       : Arena::Views{HostDevice({}).allocate(header)};
    return owned_by_this_process(std::make_unique<GpuArena>(
        neighbours != nullptr ? neighbours->group().past_abort(neighbours->members()) : alone_,
        std::move(views), gpu_, bytes));
  }

  // The state of a rank that is killed goes with its GPU's memory, so nobody can finish its part.
  std::exception_ptr update(std::span<const Job> jobs, Channel* neighbours,
                            const StepOptions& options) override {
    Stream stream = begin(options);
    std::vector<Measured> measured;
    if (neighbours == nullptr) {
      queue(Schedule(jobs, 1, SIZE_MAX, SIZE_MAX).send(0, 0, nullptr), stream, options, measured);
    } else {
      exchange(jobs, *neighbours, stream, options, measured);
    }
    last_ = gpu_->record(stream);
    if (!measured.empty()) last_->synchronize();
    for (const Measured& one : measured) merge(one);
    return nullptr;
  }

 private:
  struct Measured {
    std::vector<Job> jobs;
    std::shared_ptr<cuda::BlockFigures> blocks;
  };

  // The caller may have used another stream for the last step.
  Stream begin(const StepOptions& options) {
    Stream stream = options.stream(gpu_->id());
    gpu_->record(stream);  // which refuses one that is being captured
    if (last_) last_->block(stream);
    return stream;
  }

  template <class Call>
  void launch(const Call& call) {
    const cuda::Current current(gpu_->id().index);
    cuda::check(call(), gpu_->id().index, "launch a kernel");
  }

  // An array that kernels write and the host reads.
  template <class Result>
  std::shared_ptr<Result> results(std::size_t count) {
    return std::reinterpret_pointer_cast<Result>(
        gpu_->allocate_statistics(count * sizeof(Result) / sizeof(Statistics) + 1));
  }

  void queue(std::span<const Job> jobs, Stream stream, const StepOptions& options,
             std::vector<Measured>& measured) {
    std::vector<Update> updates;
    std::size_t blocks = 0;
    for (const Job& job : jobs) {
      updates.push_back(job.update);
      blocks += cuda::results_for(job.update.count);
    }
    cuda::BlockFigures* figures = nullptr;
    if (std::ranges::any_of(jobs, [](const Job& job) { return job.figures != nullptr; })) {
      measured.push_back({{jobs.begin(), jobs.end()}, results<cuda::BlockFigures>(blocks)});
      figures = measured.back().blocks.get();
    }
    const double eps = options.figures_eps.value_or(0);
    launch([&] { return cuda::update(cuda::native(stream), updates, figures, eps); });
  }

  static void merge(const Measured& measured) {
    const cuda::BlockFigures* next = measured.blocks.get();
    for (const Job& job : measured.jobs) {
      for (auto left = cuda::results_for(job.update.count); left > 0; --left, ++next) {
        MomentStatistics found;
        std::ranges::copy(next->of, found.of.begin());
        std::copy_n(next->bins, kBins, found.updates.begin());
        std::copy_n(next->bins + kBins, kBins, found.ratios.begin());
        if (job.figures != nullptr) job.figures->merge(found);
      }
    }
  }

  void exchange(std::span<const Job> jobs, Channel& neighbours, Stream stream,
                const StepOptions& options, std::vector<Measured>& measured) {
    const Membership& members = neighbours.members();
    Transport& transport = neighbours.transport(gpu_->id(), 0);
    const std::size_t stage_bytes =
        std::max<std::size_t>(2 * neighbours.group().scratch_bytes / members.size() / 64, 1) * 64;
    const Schedule schedule(jobs, members.size(), stage_bytes, stage_bytes);
    if (schedule.steps() == 0) return;
    const std::size_t buffer_bytes = stage_bytes * members.size();
    if (!buffers_) buffers_ = gpu_->allocate(2 * buffer_bytes);
    const auto stage = [&](int rank, std::size_t step) {
      return buffers_.get() + step % 2 * buffer_bytes + rank * schedule.bytes(step);
    };

    std::array<EventPtr, 2> gathered;
    for (std::size_t step = 0; step <= schedule.steps(); ++step) {
      if (step < schedule.steps()) {
        queue(schedule.send(members.rank, step, stage(members.rank, step)), stream, options,
              measured);
        Arrays stages = Arrays::all_gather(stage(0, step), schedule.bytes(step), members);
        stages.pre = gpu_->record(stream);
        gathered[step % 2] = transport.run({OpKind::optimizer_update, stages.count}, stages);
      }
      if (step == 0) continue;
      std::vector<Job> copies;
      for (int peer = 0; peer < members.size(); ++peer) {
        if (peer != members.rank) schedule.receive(peer, step - 1, stage(peer, step - 1), copies);
      }
      gathered[(step - 1) % 2]->block(stream);
      queue(copies, stream, options, measured);
    }
  }

  Membership alone_;
  std::shared_ptr<cuda::Gpu> gpu_;
  std::shared_ptr<std::byte> buffers_;
  EventPtr last_;  // the end of the last update
};

}  // namespace

std::unique_ptr<Worker> make_gpu_worker(DeviceId device, const Membership& alone,
                                        const GpuAllocator& gpu_allocator) {
  return std::make_unique<GpuWorker>(device, alone, gpu_allocator);
}

}  // namespace brigade::optimizer
