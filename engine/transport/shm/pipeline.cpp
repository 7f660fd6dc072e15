#include "transport/shm/pipeline.h"

#include <brigade/error.h>

#include <algorithm>
#include <utility>

#include "core/caller.h"

namespace brigade::shm {
namespace {

constexpr auto relaxed = std::memory_order_relaxed;
constexpr std::size_t steps_for_each_thread = 16;

}  // namespace

Task::Task(Header header, std::size_t steps, Kind kind)
    : op_{header, {}}, steps_(std::max<std::size_t>(steps, 1)), kind_(kind) {}

bool Task::done() {
  const State state = state_.load(std::memory_order_acquire);
  if (state == State::failed) std::rethrow_exception(error_);
  return state == State::finished;
}

void Task::synchronize(Timeout timeout) {
  if (done()) return;
  const WaitPolicy& usual = pipeline_->members_.wait_policy;
  if (!timeout || timeout == usual.timeout.now())
    return pipeline_->wait_for(*this, usual);  // no copy
  const Blocked own_deadline(false);
  pipeline_->wait_for(*this, usual.within(timeout));
}

void Task::synchronize(const WaitPolicy& wait_policy) {
  if (!done()) pipeline_->wait_for(*this, wait_policy);
}

int Task::rank() const { return pipeline_->members_.rank; }
int Task::ranks() const { return pipeline_->members_.size(); }

std::byte* Task::stage(int rank, std::size_t step) const {
  return pipeline_->controls_[rank].get() + sizeof(ControlBlock) +
         (first_ + step) % ControlBlock::stage_ring * pipeline_->stage_bytes_;
}

std::size_t Pipeline::control_bytes(std::size_t stage_bytes) {
  return sizeof(ControlBlock) + ControlBlock::stage_ring * stage_bytes;
}

Pipeline::Pipeline(Membership members, std::uint64_t channel, Views controls, Views doorbells,
                   std::size_t stage_bytes, std::size_t threads)
    : members_(std::move(members)),
      channel_(channel),
      controls_(std::move(controls)),
      doorbells_(std::move(doorbells)),
      stage_bytes_(stage_bytes),
      pool_(threads, "reducing (BRIGADE_THREADS)"),
      helper_(Helper::of(members_.global_ranks[members_.rank])) {
  helper_->add(this);
}

Pipeline::~Pipeline() {
  abort(ops_.shut_down());
  helper_->remove(this);
}

ControlBlock& Pipeline::control(int rank) const {
  return *reinterpret_cast<ControlBlock*>(controls_[rank].get());
}

Doorbell& Pipeline::doorbell(int rank) const {
  return *reinterpret_cast<Doorbell*>(doorbells_[rank].get());
}

PeerStatus Pipeline::status_of(int rank) const {
  const bool dead = doorbell(rank).presence.status() == PeerStatus::dead;
  const PeerStatus told = control(rank).presence.status();
  return dead && told <= PeerStatus::present ? PeerStatus::dead : told;
}

void Pipeline::wake_ranks() const {
  for (int rank = 0; rank < members_.size(); ++rank) doorbell(rank).progress.wake();
}

// The helper may be asleep on `progress`, if it is serving another pipeline.
void Pipeline::hand_to_helper() const {
  doorbell(members_.rank).call_helper();
  doorbell(members_.rank).progress.wake();
}

void Pipeline::submit(const std::shared_ptr<Task>& task, Driver driver) {
  {
    const std::lock_guard lock(mutex_);
    task->pipeline_ = this;
    task->first_ = std::exchange(next_step_, next_step_ + task->steps_);
    task->op_.header.channel = channel_;
    task->op_ = ops_.queue(task->op_.header);
    ops_.log.start(task->op_.ticket);
    tasks_.push_back(task);
  }
  if (fault_.is_set()) {
    abort(fault_.error());
  } else if (driver == Driver::helper) {
    hand_to_helper();
  } else {
    catch_up();
  }
}

void Pipeline::abort(std::exception_ptr error) {
  fault_.set(std::move(error));
  std::unique_lock lock(mutex_);
  const auto status = ops_.is_shut_down()                   ? PeerStatus::left
                      : is_a<MismatchError>(fault_.error()) ? PeerStatus::mismatched
                                                            : PeerStatus::failed;
  control(members_.rank).presence.end(status, message_of(fault_.error()));
  while (!tasks_.empty()) end_front(fault_.error());
  publishing_ = combining_ = 0;
  wake_ranks();
  lock.unlock();
  ops_.fail(fault_.error());
}

void Pipeline::catch_up() {
  try {
    const std::lock_guard lock(mutex_);
    while (advance()) {
    }
  } catch (const std::exception&) {
    abort(std::current_exception());
  }
}

// Later phases go first, while what they read is still in a cache.
bool Pipeline::advance() {
  return !fault_.is_set() && (collect_step() || combine_step() || publish_step());
}

bool Pipeline::publish_step() {
  if (publishing_ >= std::min(tasks_.size(), ControlBlock::header_ring)) return false;
  Task& task = *tasks_[publishing_];
  ControlBlock& mine = control(members_.rank);
  const auto step = mine.published.load(relaxed);
  if (task.kind_ == Task::Kind::staged && step >= ControlBlock::stage_ring &&
      !all_passed(&ControlBlock::collected, least_collected_, step - ControlBlock::stage_ring)) {
    return false;
  }
  // The header that this replaces is that of a task that has ended here, so all have read it.
  if (step == task.first_) mine.header(task.op_.header.sequence) = task.op_.header;
  const auto end = take_steps(task, &Task::publish, step, task.end());
  if (end == task.end()) ++publishing_;
  move(&ControlBlock::published, end);
  return true;
}

bool Pipeline::combine_step() {
  const auto step = control(members_.rank).combined.load(relaxed);
  if (!all_passed(&ControlBlock::published, least_published_, step)) return false;
  Task& task = *tasks_[combining_];
  if (step == task.first_) check_headers_of(task);
  const auto end = take_steps(task, &Task::combine, step, std::min(least_published_, task.end()));
  if (end == task.end()) {
    task.conclude();
    ++combining_;
  }
  move(&ControlBlock::combined, end);
  return true;
}

bool Pipeline::collect_step() {
  const auto step = control(members_.rank).collected.load(relaxed);
  if (!all_passed(&ControlBlock::combined, least_combined_, step)) return false;
  Task& task = *tasks_.front();
  task.collect(step - task.first_);
  if (step + 1 == task.end()) {
    --publishing_;
    --combining_;
    ops_.log.complete(task.op_.ticket);
    end_front(nullptr);
  }
  move(&ControlBlock::collected, step + 1);
  return true;
}

// Takes one step, or with a thread pool as many of those before `due` as repay its waking. Returns
// the next.
std::uint64_t Pipeline::take_steps(Task& task, void (Task::*phase)(std::size_t), std::uint64_t step,
                                   std::uint64_t due) {
  if (task.kind_ != Task::Kind::parallel || pool_.size() == 1) {
    (task.*phase)(step - task.first_);
    return step + 1;
  }
  const auto end = std::min<std::uint64_t>(due, step + steps_for_each_thread * pool_.size());
  pool_.for_each(step - task.first_, end - task.first_, [&](auto one) { (task.*phase)(one); });
  return end;
}

// This rank's own counter comes first, since that costs no cache miss.
bool Pipeline::all_passed(Counter counter, std::uint64_t& least, std::uint64_t step) const {
  if (least > step) return true;
  std::uint64_t slowest = (control(members_.rank).*counter).load(relaxed);
  for (int rank = 0; rank < members_.size() && slowest > step; ++rank) {
    slowest = std::min(slowest, (control(rank).*counter).load());
  }
  if (slowest > step) least = slowest;
  return slowest > step;
}

void Pipeline::move(Counter counter, std::uint64_t steps) {
  (control(members_.rank).*counter).store(steps);
  wake_ranks();
}

void Pipeline::end_front(const std::exception_ptr& error) {
  const auto task = std::move(tasks_.front());
  tasks_.pop_front();
  task->error_ = error;
  task->state_.store(error ? Task::State::failed : Task::State::finished,
                     std::memory_order_release);
}

// Only for a task that this rank has not begun to combine, so that no peer can have ended it.
void Pipeline::check_headers_of(const Task& task) const {
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (least_published_ > task.first_ || control(rank).published.load() > task.first_) {
      check_headers(members_, task.op_.header, rank,
                    control(rank).header(task.op_.header.sequence));
    }
  }
}

// Throws if the front task can never end.
void Pipeline::check_peers() {
  const std::lock_guard lock(mutex_);
  if (tasks_.empty() || fault_.is_set()) return;
  const Task& task = *tasks_.front();
  if (control(members_.rank).combined.load(relaxed) == task.first_) check_headers_of(task);
  check_alive(task.op_.header, task.end());
}

// Throws if a peer is gone, and otherwise calls the peers' helpers. A rank whose program has ended
// may live on in MPI_Finalize, with its channels open. Only its watchdog's last note shows that.
// Any other fate is for check_peers() to put in words.
void Pipeline::before_sleep() {
  check_peers();
  try {
    ops_.log.check_neighbours();
  } catch (const PeerError&) {
    check_peers();
    throw;
  }
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (rank != members_.rank) doorbell(rank).call_helper();
  }
}

void Pipeline::check_alive(const Header& header) const { check_alive(header, UINT64_MAX); }

// A peer that has combined the steps before `end` is no longer needed.
void Pipeline::check_alive(const Header& header, std::uint64_t end) const {
  // A rank that vanished is the likely cause of the others' failures, so it is named first.
  int culprit = -1;
  PeerStatus worst = PeerStatus::present;
  for (int rank = 0; rank < members_.size(); ++rank) {
    const PeerStatus status = status_of(rank);
    if (status > worst && control(rank).combined.load() < end) {
      worst = status;
      culprit = rank;
    }
  }
  if (culprit < 0) return;
  if (worst == PeerStatus::mismatched) throw MismatchError(control(culprit).presence.reason());
  const auto exit_report =
      ops_.log.exit_report(members_.global_ranks[culprit], worst == PeerStatus::dead);
  const auto fate = worst == PeerStatus::dead   ? " has died or exited." + exit_report
                    : worst == PeerStatus::left ? " has closed it." + exit_report
                                                : " gave up: " + control(culprit).presence.reason();
  throw PeerError(members_.describe_stall(describe(header), members_.describe(culprit) + fate));
}

// Names the ranks that hold up the earliest phase: the others may only be waiting for those.
std::string Pipeline::timeout_message() {
  const std::lock_guard lock(mutex_);
  const ControlBlock& mine = control(members_.rank);
  const auto behind = [&](Counter counter, std::uint64_t steps) {
    std::vector<int> ranks;
    for (int rank = 0; rank < members_.size(); ++rank) {
      if ((control(rank).*counter).load() < steps) ranks.push_back(rank);
    }
    return ranks;
  };
  const auto step = mine.collected.load();
  auto missing = behind(&ControlBlock::collected, step);
  if (mine.published.load() > step) {
    missing = mine.combined.load() > step ? behind(&ControlBlock::combined, step + 1)
                                          : behind(&ControlBlock::published, step + 1);
  }
  return describe_timeout(members_, tasks_.empty() ? Header{} : tasks_.front()->op_.header,
                          missing);
}

void Pipeline::wait_for(Task& task, const WaitPolicy& wait_policy) {
  const auto poll = [this, &task] {
    if (task.done()) return Poll::done;
    const std::lock_guard lock(mutex_);
    return advance() ? Poll::progressed : Poll::idle;
  };
  const auto sleep = [this, &poll](Clock::duration /*idle*/, Clock::duration limit) {
    before_sleep();
    Futex& progress = doorbell(members_.rank).progress;
    const auto prepared = progress.prepare();
    if (poll() == Poll::idle && !fault_.is_set()) progress.sleep(prepared, limit);
  };
  const Blocked blocked;
  ++waiters_;
  try {
    wait({poll, [this] { return timeout_message(); }, sleep}, wait_policy, fault_);
  } catch (const std::exception&) {
    --waiters_;
    abort(std::current_exception());
    throw;
  }
  --waiters_;
  const std::lock_guard lock(mutex_);
  if (!tasks_.empty()) hand_to_helper();
}

// Whether the front task is the same as at the last call, with no thread waiting for it.
bool Pipeline::is_neglected() {
  if (waiters_.load() > 0) return false;
  const std::lock_guard lock(mutex_);
  const std::uint64_t front = tasks_.empty() ? 0 : tasks_.front()->end();
  return std::exchange(front_seen_, front) == front && front != 0;
}

// Takes one step. Poll::done means that the helper is not needed here.
Poll Pipeline::help() {
  Poll state = Poll::done;
  try {
    if (waiters_.load() == 0) {
      const std::lock_guard lock(mutex_);
      if (!tasks_.empty()) state = advance() ? Poll::progressed : Poll::idle;
    }
  } catch (const std::exception&) {
    abort(std::current_exception());
  }
  if (state != Poll::idle) {
    stalled_.reset();
  } else if (!stalled_) {
    stalled_.emplace();
  }
  return state;
}

void Pipeline::look_for_trouble() {
  if (!stalled_) return;
  try {
    before_sleep();
    const WaitPolicy& wait_policy = members_.wait_policy;
    if (stalled_->elapsed() >= wait_policy.timeout.now()) {
      throw wait_policy.timed_out(timeout_message());
    }
  } catch (const std::exception&) {
    abort(std::current_exception());
  }
}

}  // namespace brigade::shm
