// The optimizer's work on CPUs. Results reach the peers through stages in shared memory, in the
// steps of the channel's pipeline, while they are still in a cache.
//
// If a peer fails during an update, this rank finishes it alone. It has the whole gradient, and can
// read every rank's state. The peers' journals say which elements they have updated, and those
// results are still in their stages. It works on a private copy of the state, since other survivors
// do the same, and a peer that has timed out may yet wake up.
#include <cstring>
#include <map>
#include <utility>

#include "device/host.h"
#include "optimizer/worker.h"

namespace brigade::optimizer {
namespace {

// Of a stage, for one thread at a time. Each window has a journal.
constexpr std::size_t window_bytes = 256 << 10;

// Calls `work` with the index of each job. Those in one window go in order, on one thread.
template <class Work>
void by_window(std::span<const Job> jobs, ThreadPool& pool, const Work& work) {
  if (jobs.empty()) return;
  std::vector<std::size_t> starts;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].offset % window_bytes == 0) starts.push_back(i);
  }
  starts.push_back(jobs.size());
  pool.for_each(0, starts.size() - 1, [&](std::size_t window) {
    for (std::size_t i = starts[window]; i < starts[window + 1]; ++i) work(i);
  });
}

// The figures are merged in order, so they do not depend on the threads. `journals` may be null.
// They number a piece's elements from `start` plus its offset.
void run_jobs(std::span<const Job> jobs, ThreadPool& pool, const StepOptions& options,
              cpu::Journal* journals = nullptr, std::uint64_t start = 0) {
  std::vector<MomentStatistics> figures(options.figures_eps ? jobs.size() : 0);
  by_window(jobs, pool, [&](std::size_t i) {
    const Job& job = jobs[i];
    cpu::Journal* journal = journals != nullptr ? journals + job.offset / window_bytes : nullptr;
    if (journal != nullptr) journal->begin(start + job.offset);
    cpu::update(job.update, job.figures != nullptr ? &figures[i] : nullptr,
                options.figures_eps.value_or(0), journal);
  });
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].figures != nullptr) jobs[i].figures->merge(figures[i]);
  }
}

// What each neighbour shows of an update under way: its ring of stages, its journals, and then
// Muon's directions. The pipeline's own stages would be too small to keep several threads busy.
struct Scratch {
  static constexpr std::size_t ring = shm::ControlBlock::stage_ring;

  std::size_t windows() const { return (stage_bytes - 1) / window_bytes + 1; }
  std::byte* stage(int rank, std::size_t step) const {
    return views[rank].get() + step % ring * stage_bytes;
  }
  std::span<cpu::Journal> journals(int rank) const {
    return {reinterpret_cast<cpu::Journal*>(views[rank].get() + ring * stage_bytes), windows()};
  }

  Arena::Views views;
  std::size_t stage_bytes = 0;
  std::size_t bytes = 0;  // of a view
};

class UpdateTask final : public shm::Task {
 public:
  UpdateTask(std::size_t count, const Schedule& schedule, const Scratch& scratch, ThreadPool& pool,
             const StepOptions& options)
      : Task({OpKind::optimizer_update, count}, schedule.steps(), Kind::staged),
        schedule_(schedule),
        scratch_(scratch),
        pool_(pool),
        options_(options) {}

  // Once the task has failed.
  void finish_alone(std::span<const Job> jobs) {
    std::map<Arena*, Arena::Views> arenas;
    for (const Job& job : jobs) {
      Arena& arena = job.tensor->share().arena();
      arenas.try_emplace(&arena, arena.views());
    }
    // A peer that is still at work soon stops, as it gets no further ahead than the stages' ring.
    std::vector<Update> left;
    for (Marks marks, now = take_marks(); marks != now; now = take_marks()) {
      marks = now;
      for (const auto& [arena, shared] : arenas) arena->detach(shared);
      left = what_is_left(marks);
    }
    for (const Update& update : left) cpu::update(update);
  }

 private:
  using Marks = std::vector<std::uint64_t>;  // by rank, and then by window

  std::uint64_t start_of(std::size_t step) const {
    return step * scratch_.windows() * window_bytes;
  }

  void publish(std::size_t step) override {
    run_jobs(schedule_.send(rank(), step, scratch_.stage(rank(), step)), pool_, options_,
             scratch_.journals(rank()).data(), start_of(step));
    published_ = step + 1;
  }

  void combine(std::size_t step) override {
    std::vector<Job> jobs;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank()) schedule_.receive(peer, step, scratch_.stage(peer, step), jobs);
    }
    run_jobs(jobs, pool_, options_);
    combined_ = step + 1;
  }

  Marks take_marks() const {
    Marks marks;
    for (int peer = 0; peer < ranks(); ++peer) {
      for (const cpu::Journal& journal : scratch_.journals(peer)) {
        marks.push_back(journal.mark());
      }
    }
    return marks;
  }

  // It also undoes the blocks that the peers were writing.
  std::vector<Update> what_is_left(const Marks& marks) const {
    std::vector<Update> left;
    for (std::size_t step = published_; step < steps(); ++step) {
      for (const Job& job : schedule_.send(rank(), step, nullptr)) left.push_back(job.update);
    }
    for (int peer = 0; peer < ranks(); ++peer) {
      for (std::size_t step = combined_; step < steps() && peer != rank(); ++step) {
        const auto sent = schedule_.send(peer, step, nullptr);
        std::vector<Job> received;
        schedule_.receive(peer, step, scratch_.stage(peer, step), received);
        for (std::size_t i = 0; i < sent.size(); ++i) {
          const Update& update = sent[i].update;
          const std::size_t window = sent[i].offset / window_bytes;
          const std::size_t done = scratch_.journals(peer)[window].undo(
              marks[peer * scratch_.windows() + window], update, start_of(step) + sent[i].offset);
          left.emplace_back(received[i].update).count = done;
          left.push_back(update.part(done, update.count - done));
        }
      }
    }
    return left;
  }

  const Schedule& schedule_;
  const Scratch& scratch_;
  ThreadPool& pool_;
  const StepOptions& options_;
  std::size_t published_ = 0;
  std::size_t combined_ = 0;
};

class HostWorker final : public Worker {
 public:
  explicit HostWorker(Membership alone) : alone_(std::move(alone)), device_(alone_.wait_policy) {}

  monitor::Survey::Where where(const StepOptions& options) override {
    return {nullptr, nullptr, options.threads};
  }

  std::vector<std::uint64_t> checksums(std::span<const Sample> samples,
                                       const StepOptions& options) override {
    std::vector<std::uint64_t> sums(samples.size());
    std::size_t count = 0;
    for (const Sample& sample : samples) count += sample.count;
    ThreadPool pool(threads_for(count, options), "the optimizer's comparison");
    pool.for_each(0, samples.size(), [&](std::size_t i) {
      const Sample& sample = samples[i];
      sums[i] = sample.stride > 1
                    ? checksum(sample, 0, sample.count)
                    : checksum_of_bytes(sample.data, sample.count * size_of(sample.type));
    });
    return sums;
  }

  std::shared_ptr<Arena> allocate(std::size_t bytes, Channel* neighbours) override {
    const std::size_t view_bytes = sizeof(Arena::Header) + bytes;
    if (neighbours == nullptr) {
      return std::make_shared<Arena>(alone_, Arena::Views{device_.allocate(view_bytes)}, bytes);
    }
    return std::make_shared<Arena>(neighbours->members(), share_memory(*neighbours, view_bytes),
                                   bytes);
  }

  void prepare(std::span<Tensor* const> tensors, Channel* neighbours, int threads) override {
    if (neighbours == nullptr) return;
    const Membership& members = neighbours->members();
    // A stage must give each thread several times the work that it takes to wake it.
    scratch_.stage_bytes = (threads > 1 ? 2 * threads : 1) * neighbours->group().chunk_bytes;
    std::vector<std::size_t> ends(members.size(), Scratch::ring * scratch_.stage_bytes +
                                                      scratch_.windows() * sizeof(cpu::Journal));
    std::vector<std::tuple<Tensor*, int, ByteRange>> directions;
    for (Tensor* tensor : tensors) {
      for (int rank = 0; tensor->custom && rank < members.size(); ++rank) {
        const std::size_t bytes = tensor->state->form.bytes(tensor->share().slices[rank]);
        if (bytes > 0) directions.emplace_back(tensor, rank, ByteRange{ends[rank], bytes});
        ends[rank] += (bytes + 63) / 64 * 64;
      }
    }
    if (const std::size_t bytes = std::ranges::max(ends); bytes > scratch_.bytes) {
      scratch_.views = share_memory(*neighbours, bytes);
      scratch_.bytes = bytes;
    }
    for (const auto& [tensor, rank, range] : directions) {
      std::byte* place = scratch_.views[rank].get() + range.offset;
      if (rank == members.rank) std::memcpy(place, tensor->direction.get(), range.size);
      tensor->direction = {scratch_.views[rank], place};
    }
    for (auto& journal : scratch_.journals(members.rank)) {
      journal.clear();
    }
  }

  std::exception_ptr update(std::span<const Job> jobs, Channel* neighbours,
                            const StepOptions& options) override {
    std::size_t count = 0;
    for (const Job& job : jobs) count += job.tensor->count;
    ThreadPool pool(threads_for(count, options), "the optimizer's update");
    if (neighbours == nullptr) {
      run_jobs(Schedule(jobs, 1, SIZE_MAX, window_bytes).send(0, 0, nullptr), pool, options);
      return nullptr;
    }
    const Schedule schedule(jobs, neighbours->members().size(), scratch_.stage_bytes, window_bytes);
    const auto task = std::make_shared<UpdateTask>(count, schedule, scratch_, pool, options);
    try {
      neighbours->node()->pipeline->submit(task, shm::Driver::caller);
      task->synchronize();
    } catch (const std::exception&) {
      task->finish_alone(jobs);
      return std::current_exception();
    }
    return nullptr;
  }

 private:
  static std::size_t threads_for(std::size_t count, const StepOptions& options) {
    return std::clamp<std::size_t>(count / window_bytes, 1, options.threads);
  }

  Membership alone_;
  HostDevice device_;
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<Worker> make_host_worker(const Membership& alone) {
  return std::make_unique<HostWorker>(alone);
}

}  // namespace brigade::optimizer
