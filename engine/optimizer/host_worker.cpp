// The optimizer's work on CPUs. New weights reach the peers through the stages of the shared-memory
// pipeline, while they are still in a cache.
#include <utility>

#include "device/host.h"
#include "optimizer/worker.h"

namespace brigade::optimizer {
namespace {

// Of weights, for one thread at a time.
constexpr std::size_t piece_bytes = 256 << 10;

// The figures are merged in order, so they do not depend on the threads.
void run_jobs(std::span<const Job> jobs, ThreadPool& pool, const StepOptions& options) {
  if (jobs.empty()) return;
  std::vector<MomentStatistics> figures(options.figures_eps ? jobs.size() : 0);
  pool.for_each(0, jobs.size(), [&](std::size_t i) {
    cpu::update(jobs[i].update, jobs[i].figures != nullptr ? &figures[i] : nullptr,
                options.figures_eps.value_or(0));
  });
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].figures != nullptr) jobs[i].figures->merge(figures[i]);
  }
}

class UpdateTask final : public shm::Task {
 public:
  UpdateTask(std::size_t count, const Schedule& schedule, ThreadPool& pool,
             const StepOptions& options)
      : Task({OpKind::optimizer_update, count}, schedule.steps(), Kind::staged),
        schedule_(schedule),
        pool_(pool),
        options_(options) {}

 private:
  void publish(std::size_t step) override {
    run_jobs(schedule_.send(rank(), step, stage(rank(), step)), pool_, options_);
  }

  void combine(std::size_t step) override {
    std::vector<Job> copies;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank()) schedule_.receive(peer, step, stage(peer, step), copies);
    }
    run_jobs(copies, pool_, options_);
  }

  const Schedule& schedule_;
  ThreadPool& pool_;
  const StepOptions& options_;
};

class HostWorker final : public Worker {
 public:
  explicit HostWorker(Membership alone) : alone_(std::move(alone)), device_(alone_.wait_policy) {}

  monitor::Survey::Where where(const StepOptions& options) override {
    return {nullptr, nullptr, options.threads};
  }

  std::vector<std::uint64_t> checksums(std::span<const Sample> samples,
                                       const StepOptions& /*options*/) override {
    std::vector<std::uint64_t> sums;
    for (const Sample& sample : samples) sums.push_back(checksum(sample, 0, sample.count));
    return sums;
  }

  std::shared_ptr<Arena> allocate(std::size_t bytes, Neighbours* neighbours) override {
    bytes += sizeof(Arena::Header);
    if (neighbours == nullptr)
      return std::make_shared<Arena>(alone_, Arena::Views{device_.allocate(bytes)});
    return std::make_shared<Arena>(neighbours->members(), neighbours->share_memory(bytes));
  }

  void update(std::span<const Job> jobs, Neighbours* neighbours,
              const StepOptions& options) override {
    std::size_t count = 0;
    for (const Job& job : jobs) count += job.tensor->count;
    ThreadPool pool(std::clamp<std::size_t>(count / piece_bytes, 1, options.threads),
                    "the optimizer's update");
    if (neighbours == nullptr) {
      return run_jobs(Schedule(jobs, 1, SIZE_MAX, piece_bytes).send(0, 0, nullptr), pool, options);
    }
    const Schedule schedule(jobs, neighbours->members().size(),
                            neighbours->pipeline().stage_bytes(), piece_bytes);
    neighbours->run(std::make_shared<UpdateTask>(count, schedule, pool, options));
  }

 private:
  Membership alone_;
  HostDevice device_;
};

}  // namespace

std::unique_ptr<Worker> make_host_worker(const Membership& alone) {
  return std::make_unique<HostWorker>(alone);
}

}  // namespace brigade::optimizer
