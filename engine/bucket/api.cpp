// brigade::Reducer: the public face of BucketReducer, and the copy back.
#include <brigade/reducer.h>

#include <utility>

#include "bucket/precision.h"
#include "bucket/profile.h"
#include "bucket/reducer.h"
#include "core/process.h"
#include "core/system.h"

namespace brigade {

struct Reducer::State {
  // Results go to the host's consumer, the calling thread, whatever stream the GPU's have.
  static Consumers consumers(Stream stream) {
    return [stream](DeviceId id) { return id.kind == DeviceId::Kind::host ? nullptr : stream; };
  }

  struct Copy {
    void* destination = nullptr;
    bool made = false;
  };

  void copy_back(std::size_t index, Stream consumer) {
    Copy& copy = copies[index];
    if (copy.destination == nullptr || std::exchange(copy.made, true)) return;
    const TensorEntry& tensor = reducer->tensors()[index];
    const SlotRef place = reducer->results().place(index);
    if (copy.destination == place.address()) return;
    place.bucket->device().copy(consumers(consumer)(tensor.device), copy.destination,
                                place.address(), tensor.count * size_of(tensor.type));
  }

  // Hands a gradient to ready() or accumulate(), and remembers where its result should go.
  template <class Call>
  void pass(Call call, std::size_t index, Gradient gradient) {
    if (gradient.copy_back && gradient.release) {
      throw UsageError(cat("the gradient of tensor ", index, " has both copy_back and release, ",
                           "but memory that receives the result cannot be freed. Keep one."));
    }
    void* const copy = gradient.copy_back ? gradient.data : nullptr;
    (*reducer.*call)(index, std::move(gradient));
    if (copy != nullptr) copies[index] = {copy};
  }

  void finish(Stream consumer);

  // Whether the caller is handling what finish() has just thrown, or is being unwound by it.
  bool handles_failed_finish() const {
    return failed_finish && reducer->idle() &&
           (std::current_exception() == failed_finish || std::uncaught_exceptions() > 0);
  }

  std::shared_ptr<BucketReducer> reducer;
  std::exception_ptr failed_finish;  // until the next finish() or abandon()
  std::vector<Copy> copies;
  std::optional<std::string> profile;         // where this round's times are to be written
  std::optional<RoundStatistics> statistics;  // of the last round, once asked for
  bool sound = false;                         // whether the last round finished well
};

Reducer::Reducer(const Communicator& communicator, std::vector<TensorSpec> tensors, Options options)
    : state_(std::make_unique<State>()) {
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size());
  for (TensorSpec& tensor : tensors) entries.push_back({std::move(tensor)});
  BucketReducer::check(entries, options);
  assign_wire_types(entries, options);
  state_->copies.resize(entries.size());
  state_->reducer = owned_by_this_process(std::make_unique<BucketReducer>(
      std::make_shared<Channel>(communicator.group_), std::move(entries), std::move(options)));
}

Reducer::Reducer(Reducer&& other) noexcept = default;
Reducer& Reducer::operator=(Reducer&& other) noexcept = default;
Reducer::~Reducer() = default;

void* Reducer::slot(std::size_t index) { return state_->reducer->slot(index); }

void Reducer::accumulate(std::size_t index, Gradient gradient) {
  state_->pass(&BucketReducer::accumulate, index, std::move(gradient));
}

void Reducer::ready(std::size_t index, Gradient gradient) {
  state_->pass(&BucketReducer::ready, index, std::move(gradient));
}

void* Reducer::wait(std::size_t index, Stream consumer) {
  void* result = state_->reducer->wait(index, State::consumers(consumer));
  state_->copy_back(index, consumer);
  return result;
}

void Reducer::State::finish(Stream consumer) {
  const auto failed_ranks = reducer->finish(consumers(consumer));
  sound = failed_ranks.empty();
  statistics.reset();
  for (std::size_t index = 0; index < copies.size(); ++index) {
    if (reducer->agreed(index, Note::late)) copies[index].made = false;
    if (sound) copy_back(index, consumer);
    copies[index] = {};
  }
  if (profile && sound) {
    write_file(*std::exchange(profile, {}),
               encode_profile(reducer->tensors(), reducer->stopwatch().seconds()));
  }
  if (profile) reducer->stopwatch().time_next_round();
  if (!sound) throw reducer->aborted_by(failed_ranks);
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
  // That round is over on every rank. Another would abort the peers' next step, and so on for ever.
  const bool over = state_->handles_failed_finish();
  state_->failed_finish = nullptr;
  if (over) return;
  state_->sound = false;
  std::fill(state_->copies.begin(), state_->copies.end(), State::Copy{});
  state_->reducer->flush(true);
  state_->reducer->finish(State::consumers(nullptr));
  if (state_->profile) state_->reducer->stopwatch().time_next_round();
}

void* Reducer::result(std::size_t index) const {
  BucketReducer& reducer = *state_->reducer;
  reducer.slot(index);  // checks the index
  if (!state_->sound || !reducer.idle()) {
    throw UsageError(cat("there is no result for ", reducer.tensors()[index].name,
                         ": a result lasts from a finish() that succeeds until the next round."));
  }
  return reducer.agreed(index, Note::used) ? reducer.results().place(index).address() : nullptr;
}

GradientStatistics Reducer::statistics(std::size_t index) const {
  if (!state_->reducer->settings().eps) {
    throw UsageError("this reducer takes no statistics. Give it Options::statistics_eps.");
  }
  if (result(index) == nullptr) return {};
  auto& round = state_->statistics;
  if (!round) {
    RoundStatistics pending = state_->reducer->statistics();
    pending.wait();
    round = std::move(pending);
  }
  const RoundStatistics::Entry& entry = round->entries[index];
  return {*entry.reduced, entry.whole_local()};
}

ReducerPlan Reducer::plan() const { return state_->reducer->plan(); }

void Reducer::record_profile(std::string path) {
  if (!state_->reducer->idle()) {
    throw UsageError("a profile covers a whole round. Call record_profile() after finish().");
  }
  state_->profile = std::move(path);
  state_->reducer->stopwatch().time_next_round();
}

std::vector<std::vector<std::size_t>> Reducer::buckets() const {
  std::vector<std::vector<std::size_t>> result;
  for (const Bucket& bucket : state_->reducer->layout().buckets()) {
    auto& indices = result.emplace_back();
    for (const Slot& slot : bucket.plan().slots) indices.push_back(slot.tensor);
  }
  return result;
}

}  // namespace brigade
