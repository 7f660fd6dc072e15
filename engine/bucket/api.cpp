// brigade::Reducer: opens a Round at the first gradient, keeps its result, and copies back.
#include <brigade/reducer.h>

#include <unistd.h>

#include <tuple>
#include <utility>

#include "bucket/precision.h"
#include "bucket/profile.h"
#include "bucket/round.h"
#include "core/system.h"
#include "transport/array_collectives.h"

namespace brigade {
namespace {

// Results on the host are for the calling thread, whatever stream the GPU's have.
Readers readers_on(Stream stream) {
  return [stream](DeviceId id) { return id.kind == DeviceId::Kind::host ? nullptr : stream; };
}

// A round, and where its results are to be copied.
struct OpenRound : Round {
  using Round::Round;

  struct Copy {
    void* destination = nullptr;
    bool made = false;  // by wait()
  };
  std::vector<Copy> copies;  // by tensor; empty if there are none
  std::optional<ArrayCollectives::GpusBusy> gpus_busy;
};

}  // namespace

struct Reducer::State {
  State(const std::shared_ptr<Group>& group, std::vector<TensorEntry> tensors,
        const Options& options)
      : reducer(std::make_shared<Channel>(group), std::move(tensors), options) {
    reducer.reserve();
  }

  OpenRound& open() {
    if (round) return *round;
    result.reset();
    return round.emplace(reducer, RoundConfig{.timed = profile.has_value()});
  }

  // Hands a gradient to ready() or accumulate().
  void pass(void (Round::*call)(std::size_t, Gradient), std::size_t index, Gradient gradient) {
    if (gradient.copy_back && gradient.release) {
      throw UsageError(cat("the gradient of tensor ", index, " has both copy_back and release, ",
                           "but memory that receives the result cannot be freed. Keep one."));
    }
    if (!round) reducer.slot(index, gradient);  // one that is refused opens no round
    void* const copy = gradient.copy_back ? gradient.data : nullptr;
    (open().*call)(index, std::move(gradient));
    const bool on_gpu = reducer.tensors()[index].device.kind != DeviceId::Kind::host;
    if (on_gpu && call == &Round::ready && !round->gpus_busy) {
      round->gpus_busy.emplace(*reducer.channel()->group().collectives);
    }
    if (copy == nullptr) return;
    round->copies.resize(reducer.tensors().size());
    round->copies[index] = {copy};
  }

  void copy_back(std::size_t index, SlotRef slot, void* destination, Stream consumer) const {
    const TensorEntry& tensor = reducer.tensors()[index];
    if (destination == nullptr || destination == slot.address()) return;
    slot.bucket->device().copy(readers_on(consumer)(tensor.device), destination, slot.address(),
                               tensor.count * size_of(tensor.type));
  }

  void finish(Stream consumer) {
    RoundResult done = open().finish(readers_on(consumer));
    const auto copies = std::move(round->copies);
    round.reset();
    if (const auto ranks = done.flags.failed_ranks(); !ranks.empty())
      throw reducer.aborted_by(ranks);
    for (std::size_t index = 0; index < copies.size(); ++index) {
      if (copies[index].made && !done.flags.has(index, GradFlag::late)) continue;
      copy_back(index, done.layout->slot(index), copies[index].destination, consumer);
    }
    result = std::move(done);
    if (!profile) return;
    write_file(*std::exchange(profile, {}), encode_profile(reducer.tensors(), result->seconds));
  }

  const pid_t process = getpid();
  BucketReducer reducer;
  std::optional<OpenRound> round;      // it stays if it breaks, and throws its error from then on
  std::optional<RoundResult> result;   // of the last round, if that went well and none is open
  std::exception_ptr failed_finish;    // until the next finish() or abandon()
  std::optional<std::string> profile;  // where the times of the next sound round are to be written
};

Reducer::Reducer(const Communicator& communicator, std::vector<TensorSpec> tensors,
                 Options options) {
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (TensorSpec& tensor : tensors) entries.push_back({std::move(tensor)});
  BucketReducer::check(entries, options);
  assign_wire_types(entries, options);
  state_ = std::make_unique<State>(communicator.group_, std::move(entries), options);
}

Reducer::Reducer(Reducer&& other) noexcept = default;

Reducer& Reducer::operator=(Reducer&& other) noexcept {
  Reducer(std::move(other)).state_.swap(state_);
  return *this;
}

// A forked child has none of its threads, and leaves it be.
Reducer::~Reducer() {
  if (state_ && state_->process != getpid()) std::ignore = state_.release();
}

const BucketReducer& Reducer::engine() const { return state_->reducer; }

void* Reducer::slot(std::size_t index) { return state_->reducer.slot(index).address(); }

void Reducer::accumulate(std::size_t index, Gradient gradient) {
  state_->pass(&Round::accumulate, index, std::move(gradient));
}

void Reducer::ready(std::size_t index, Gradient gradient) {
  state_->pass(&Round::ready, index, std::move(gradient));
}

void* Reducer::wait(std::size_t index, Stream consumer) {
  const SlotRef slot = state_->reducer.slot(index);
  if (!state_->round) {
    throw UsageError(
        cat("cannot wait for ", state_->reducer.tensors()[index].name, ": no round is open."));
  }
  void* result = state_->round->wait(index, readers_on(consumer));
  auto& copies = state_->round->copies;
  if (!copies.empty() && !std::exchange(copies[index].made, true)) {
    state_->copy_back(index, slot, copies[index].destination, consumer);
  }
  return result;
}

void Reducer::finish(Stream consumer) {
  state_->failed_finish = nullptr;
  try {
    state_->finish(consumer);
  } catch (const std::exception&) {
    state_->failed_finish = std::current_exception();
    throw;
  }
}

void Reducer::abandon() {
  // A caller that is handling what finish() threw, or is being unwound by it, means the round that
  // is over on every rank. Another would abort the peers' next step, and so on for ever.
  const auto thrown = std::exchange(state_->failed_finish, nullptr);
  const bool handling = std::current_exception() == thrown || std::uncaught_exceptions() > 0;
  if (thrown && handling && !state_->round) return;
  state_->open().flush(true);
  state_->round->finish(readers_on(nullptr));
  state_->round.reset();
}

void* Reducer::result(std::size_t index) const {
  state_->reducer.slot(index);  // checks the index
  const auto& result = state_->result;
  if (!result) {
    throw UsageError(cat("there is no result for ", state_->reducer.tensors()[index].name,
                         ": a result lasts from a finish() that succeeds until the next round."));
  }
  return result->flags.has(index, GradFlag::used) ? result->layout->slot(index).address() : nullptr;
}

GradientStatistics Reducer::statistics(std::size_t index) const {
  if (!state_->reducer.planner().options().statistics_eps) {
    throw UsageError("this reducer takes no statistics. Give it Options::statistics_eps.");
  }
  if (result(index) == nullptr) return {};
  RoundStatistics& statistics = state_->result->statistics;
  statistics.wait();
  statistics.events.clear();  // so that asking for every tensor takes linear time
  return {*statistics.entries[index].reduced, statistics.entries[index].whole_local()};
}

ReducerPlan Reducer::plan() const { return state_->reducer.planner().describe(); }

void Reducer::record_profile(std::string path) {
  if (state_->round) {
    throw UsageError("a profile covers a whole round. Call record_profile() after finish().");
  }
  state_->profile = std::move(path);
}

std::vector<std::vector<std::size_t>> Reducer::buckets() const {
  return state_->reducer.planner().layout()->contents();
}

}  // namespace brigade
