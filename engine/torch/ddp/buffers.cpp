#include "torch/ddp/buffers.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "torch/ddp/progress.h"
#include "trace/loss.h"
#include "trace/watch.h"

namespace brigade::ddp {
namespace {

using namespace std::chrono_literals;

// A message's kind.
enum BufferMessage : std::int64_t {
  broadcast,  // stock would broadcast in this forward
  spare,      // stock would not, but a peer that skipped rank 0's validation still waits for one
  // Questions, and their answers.
  how_far,
  as_they_are,
  left_out,
};

// The pause before a waiting rank asks. It is short if rank 0 did not come last time either.
constexpr Clock::duration usual_pause = 20ms;
constexpr Clock::duration short_pause = 1ms;
constexpr Clock::duration longest_pause = 250ms;
constexpr std::chrono::seconds last_message_limit{5};

// Just short of the time after which the watchdog would warn.
Clock::duration patience(const Membership& members) {
  return std::min<Clock::duration>(60s, members.wait_policy.timeout.now() / 2) * 9 / 10;
}

// The number of rank 0's last message in that period.
ForwardId last_of(const ForwardId& forward) {
  return {forward.wrapper, forward.period, std::numeric_limits<std::int64_t>::max()};
}

Facts facts_of(const Manifest& manifest) {
  Facts facts;
  for (const Manifest::Entry& entry : manifest.entries()) {
    facts.emplace(cat("buffer ", entry.name),
                  cat(entry.type, ", shape ", c10::IntArrayRef(entry.sizes)));
  }
  return facts;
}

}  // namespace

// What a wrapper shares with its copies. Any thread may call it.
struct Buffers::Family {
  struct Member {
    WrapperId id;
    std::weak_ptr<BufferSource> source;
  };
  struct Copies {
    std::int64_t made = 0;
    std::int64_t run = 0;
  };

  Family(const TorchStore& store, const Membership& members, Groups groups)
      : members(members),
        groups(std::move(groups)),
        progress(members),
        mailbox(store, members, [this](const auto& question) { return answer(question); }) {
    if (members.rank != 0) op_log.emplace(members, "buffers", 0, members.rank);
  }

  std::shared_ptr<BufferSource> add(WrapperId id, BufferSource::Walk walk) {
    if (members.rank != 0) return nullptr;
    auto source = std::make_shared<BufferSource>(std::move(walk));
    const std::lock_guard lock(mutex);
    std::erase_if(wrappers, [](const Member& member) { return member.source.expired(); });
    wrappers.push_back({id, source});
    return source;
  }

  WrapperId new_copy() {
    const std::lock_guard lock(mutex);
    const std::int64_t period = mailbox.period();
    return {.made = period, .by_birth = ++copies[period].made};
  }

  // Brings a wrapper's id up to date as it starts a forward.
  WrapperId at_forward(WrapperId id) {
    if (id.is_original()) return id;
    const std::lock_guard lock(mutex);
    id.siblings = copies[id.made].made;
    if (id.by_first_forward != 0) return id;
    id.by_first_forward = ++copies[id.made].run;
    for (Member& member : wrappers) {
      if (member.id.made == id.made && member.id.by_birth == id.by_birth) member.id = id;
    }
    return id;
  }

  std::shared_ptr<BufferSource> source_of(const WrapperId& wanted) {
    const std::lock_guard lock(mutex);
    for (auto& [id, source] : wrappers) {
      if (!id.is_original()) id.siblings = copies[id.made].made;
      if (id.matches(wanted)) return source.lock();
    }
    return nullptr;
  }

  std::string answer(const Message::Header& question) {
    if (question.kind == how_far) return progress.report(static_cast<int>(question.asker));
    const auto source = source_of(question.forward.wrapper);
    if (!source) return {};
    return question.kind == left_out ? source->left_out() : source->as_they_are();
  }

  // All ranks are past the forwards before.
  void forget_messages() {
    mailbox.start_period();
    std::unique_lock lock(mutex);
    const std::vector all = wrappers;
    lock.unlock();
    for (const Member& member : all) {
      if (const auto source = member.source.lock()) source->on_round_end();
    }
  }

  const Membership members;
  const Groups groups;
  const Progress progress;
  std::optional<trace::OpLog> op_log;  // shows a rank's wait to the watchdog
  std::mutex mutex;
  std::vector<Member> wrappers;           // on rank 0
  std::map<std::int64_t, Copies> copies;  // by the period in which they were made
  Mailbox mailbox;                        // last, since its thread calls answer()
};

Buffers::Buffers(const TorchStore& store, const Membership& members, BufferSource::Walk walk,
                 Groups groups)
    : family_(std::make_shared<Family>(store, members, std::move(groups))),
      source_(family_->add({}, std::move(walk))) {}

Buffers::Buffers(const Buffers& original, BufferSource::Walk walk)
    : family_(original.family_), forward_{family_->new_copy()} {
  source_ = family_->add(forward_.wrapper, std::move(walk));
}

void Buffers::count(bool trains) {
  forward_.wrapper = family_->at_forward(forward_.wrapper);
  if (const std::int64_t period = family_->mailbox.period(); period != forward_.period) {
    forward_ = {forward_.wrapper, period};
    overdue_.reset();
  }
  forward_.training += trains ? 1 : 0;
  forward_.other = trains ? 0 : forward_.other + 1;
}

void Buffers::take(const List& buffers, bool wanted, bool trains) {
  if (!wanted && !trains && (!ran_alone_ || overdue_ || is_behind())) return;
  count(trains);
  if (source_) {
    if (!std::exchange(has_validated_, !trains) && !wanted) return;
    return family_->mailbox.send({wanted ? broadcast : spare, forward_},
                                 source_->at_forward(buffers));
  }
  if (!wanted && !ran_alone_) return;

  std::optional<Message> message;
  family_->op_log->record({"receive of rank 0's buffers"}, [&] { message = await(trains); });
  answered_ = message && message->header.asker != 0;
  ran_alone_ = answered_ && !trains;
  if (!answered_) overdue_.reset();
  // Rank 0 was at an operation, and not merely slow, so it has left out this forward.
  if (ran_alone_ && !overdue_) --forward_.other;
  if (!message) return;
  const ForwardId& sent = message->header.forward;
  if (sent.number() == forward_.number()) family_->mailbox.drop(sent);
  if (wanted || message->header.kind != spare) apply(*message, buffers, trains);
}

bool Buffers::is_behind() const {
  return !report_.empty() && family_->progress.is_behind(report_, family_->groups());
}

// A report is judged after a pause. A thread of this rank's may have been about to start the same
// operation as rank 0's.
std::optional<Message> Buffers::await(bool trains) {
  const Communicating communicating;
  const Membership& members = family_->members;
  Mailbox& mailbox = family_->mailbox;
  if (!answered_) report_.clear();
  bool asks_now = overdue_ == trains || is_behind();
  for (WaitingTime waited; !mailbox.loss();) {
    const Clock::duration pause =
        std::clamp(waited.elapsed() / 4, answered_ ? short_pause : usual_pause, longest_pause);
    if (auto message = mailbox.find(forward_, asks_now ? 0s : pause)) return message;
    if (members.wait_policy.interrupt) members.wait_policy.interrupt();
    asks_now = asks_now || is_behind();
    if (!asks_now && waited.elapsed() >= patience(members)) {
      members.log.warning(members.describe(0), " has not run the forward that this rank is in ",
                          "within ", describe_seconds(patience(members)),
                          ", so the forward takes its buffers as they are. To validate on one ",
                          "rank without this wait, call the wrapper's .module.");
      asks_now = true;
      overdue_ = trains;
    }
    const auto answer = mailbox.ask({asks_now ? as_they_are : how_far, forward_});
    if (!answer) break;
    if (asks_now) return mailbox.find(forward_).value_or(*answer);
    report_ = *answer->body;
    asks_now = answer->header.forward.period > forward_.period;  // rank 0's round has opened
  }
  if (auto message = mailbox.find(forward_)) return message;

  const std::string trouble =
      cat(members.describe(members.rank), " is in a forward, which takes the buffers of group \"",
          members.name, "\", but ", mailbox.loss().value_or(""));
  if (trains && forward_.wrapper.is_original())
    throw PeerError(trouble + trace::explain_loss(members, std::nullopt));
  if (!std::exchange(warned_of_loss_, true))
    members.log.warning(trouble, " The forward uses this rank's own buffers.");
  return std::nullopt;
}

void Buffers::apply(const Message& message, const List& buffers, bool trains) {
  if (message.body->empty()) return;  // rank 0 has no such copy of the wrapper
  const BySize own(buffers);
  const c10::Device device = place_for(buffers);
  BufferValues values = BufferValues::decode(*message.body);
  restore(Snapshot::decode(values.small, device), own.small, 0, trains);
  if (values.large.empty()) {
    if (Snapshot::of(own.large, device).digest() == values.digest) return;
    const auto answer = family_->mailbox.ask({left_out, forward_});
    if (answer && !answer->body->empty()) {
      values.large = *answer->body;
    } else if (const auto last = family_->mailbox.find(last_of(forward_))) {
      values.large = BufferValues::decode(*last->body).large;
    } else {
      throw PeerError(cat(family_->members.describe(0), " ended before ",
                          family_->members.describe(family_->members.rank), " had its buffers."));
    }
  }
  restore(Snapshot::decode(values.large, device), own.large, 0, trains);
}

void Buffers::restore(const Snapshot& values, const List& buffers, int source, bool trains) {
  for (const NamedTensor& buffer : buffers) {
    if (const auto* entry = values.manifest->find(buffer)) values.restore(*entry, buffer.tensor);
  }
  if (!mismatch_.empty() || values.manifest->describes(buffers)) return;
  // The close raises it, on every rank. The warning is for a script that never gets there.
  const Membership& members = family_->members;
  const std::string mismatch =
      difference(members, source, facts_of(*values.manifest), facts_of(Manifest(buffers)));
  members.log.warning("a forward could not take all buffers: ", mismatch, ".");
  if (trains) mismatch_ = mismatch;
}

bool Buffers::take_together(const Replica& replica, const List& buffers, bool wanted) {
  Channel& channel = *replica.channel;
  const DeviceId device =
      replica.buckets().empty() ? DeviceId{} : replica.buckets()[0].plan().device;
  const int rank = channel.members().rank;
  std::vector<std::uint8_t> wants(channel.members().size());
  wants[rank] = wanted ? 1 : 0;
  channel.allreduce_or<std::uint8_t>(wants);
  const auto source =
      static_cast<int>(wants.rend() - std::find(wants.rbegin(), wants.rend(), 1)) - 1;
  if (source < 0) return false;
  family_->forget_messages();
  ran_alone_ = false;

  Snapshot values = Snapshot::of(rank == source ? buffers : List{}, torch_device(device));
  values.manifest =
      std::make_shared<Manifest>(channel.broadcast(values.manifest->encode(), source));
  if (rank != source) {
    values.bytes =
        at::empty({static_cast<std::int64_t>(values.manifest->bytes())}, values.bytes.options());
  }
  broadcast_in_place(channel, values.bytes, source);
  if (wanted && source != rank) restore(values, buffers, source, true);
  return true;
}

void Buffers::leave(const List& buffers) {
  if (!source_) return;
  std::string values = source_->last_values(buffers);
  const WrapperId& id = forward_.wrapper;
  if (values.empty() || (!id.is_original() && id.by_first_forward == 0)) return;
  family_->mailbox.send({broadcast, last_of({id, family_->mailbox.period()})}, std::move(values),
                        last_message_limit);
}

void Buffers::on_open(Replica& replica) {
  // Under Join, a peer may yet have forwards to run.
  if (const auto module = replica.join ? replica.owner.buffers() : std::nullopt) {
    const NoModesGuard no_modes;
    while (take_together(replica, unwrapped(module->buffers), false)) {
    }
  }
  family_->mailbox.start_period();
}

void Buffers::on_flush(const Close& close) {
  if (!mismatch_.empty()) close.flags.set(RoundFlag::buffers_differ);
}

void Buffers::on_flags(const Close&) { family_->forget_messages(); }

void Buffers::verify_step(const Close& close) {
  if (close.flags.has(RoundFlag::buffers_differ))
    throw_first_difference(*close.replica.channel, std::exchange(mismatch_, {}));
}

}  // namespace brigade::ddp
