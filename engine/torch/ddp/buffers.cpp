#include "torch/ddp/buffers.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

namespace brigade::ddp {
namespace {

Facts facts_of(const Manifest& manifest) {
  Facts facts;
  for (const Manifest::Entry& entry : manifest.entries()) {
    facts.emplace(cat("buffer ", entry.name),
                  cat(entry.type, ", shape ", c10::IntArrayRef(entry.sizes)));
  }
  return facts;
}

}  // namespace

Buffers::Buffers(std::shared_ptr<Channel> channel, const TorchStore& store, DeviceId device,
                 const List& buffers)
    : channel_(std::move(channel)),
      device_(channel_->transport(device).device()),
      mailbox_(store, channel_->members()) {
  share(buffers, 0, true);
}

Buffers::Mark Buffers::mark_of(const at::Tensor& buffer) {
  return {identity_of(buffer), internals::version_of(buffer)};
}

Snapshot Buffers::snapshot(const List& buffers) {
  if (!manifest_ || !manifest_->describes(buffers)) manifest_ = std::make_shared<Manifest>(buffers);
  return Snapshot::of(buffers, manifest_, device_);
}

void Buffers::remember(const List& buffers, Snapshot values) {
  own_ = std::move(values);
  marks_.clear();
  for (const NamedTensor& buffer : buffers) marks_.push_back(mark_of(buffer.tensor));
}

void Buffers::take_fresh(const List& buffers, bool wanted) {
  if (rank() == 0) return send(buffers);
  const auto message = mailbox_.receive(period_);
  if (!message) {
    if (wanted) take_copy(buffers);
    return;
  }
  if (message->body.defined()) copy_ = Snapshot::decode(message->body, device_);
  const bool missed_some = std::exchange(departures_, 0) != message->kind;
  if (wanted || missed_some) take_all(buffers, 0);
}

void Buffers::send(const List& buffers) {
  Message message{period_, std::exchange(departures_, 0)};
  if (Snapshot now = snapshot(buffers); !peers_have_copy_ || now != copy_) {
    message.body = now.encode();
    copy_ = std::move(now);
    peers_have_copy_ = true;
  }
  mailbox_.send(std::move(message));
}

void Buffers::take_all(const List& buffers, int source) {
  for (const NamedTensor& buffer : buffers) {
    if (const auto* entry = copy_.manifest->find(buffer)) {
      copy_.restore(*entry, buffer.tensor, device_);
    }
  }
  if (copy_.manifest->describes(buffers)) return remember(buffers, copy_);

  remember(buffers, snapshot(buffers));
  if (!mismatch_.empty()) return;
  // The close raises it, on every rank. The warning is for a script that never gets there.
  const Membership& members = channel_->members();
  mismatch_ = difference(members, source, facts_of(*copy_.manifest), facts_of(*manifest_));
  members.log.warning("a forward could not take all buffers: ", mismatch_, ".");
}

void Buffers::take_copy(const List& buffers) {
  const Differences differences = compare(buffers);
  for (const auto& [buffer, entry] : differences.owed)
    copy_.restore(*entry, buffer->tensor, device_);
  if (!differences.any_changed) return;
  const at::Tensor bytes = snapshot(buffers).bytes.cpu();
  const std::uint64_t now =
      digest({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  departures_ = static_cast<std::int64_t>(digest(cat(departures_, " ", now)) >> 1 | 1);
}

Buffers::List Buffers::owed(const List& buffers) {
  List values;
  for (const auto& [buffer, entry] : compare(buffers).owed) {
    values.push_back({buffer->name, copy_.values(*entry)});
  }
  return values;
}

Buffers::Differences Buffers::compare(const List& buffers) {
  const Snapshot now = snapshot(buffers);
  if (rank() == 0) return {{}, now != copy_};
  Differences differences;
  const at::Tensor present = now.bytes.cpu();
  const at::Tensor copied = copy_.bytes.cpu();
  const at::Tensor earlier = own_.bytes.cpu();
  const auto bytes_of = [](const at::Tensor& bytes, const Manifest::Entry& entry) {
    return std::string_view(static_cast<const char*>(bytes.const_data_ptr()) + entry.range.offset,
                            entry.range.size);
  };
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const auto values = bytes_of(present, now.manifest->entries()[i]);
    const auto* theirs = copy_.manifest->find(buffers[i]);
    if (theirs != nullptr && values == bytes_of(copied, *theirs)) continue;
    const auto* own = own_.manifest->find(buffers[i]);
    if (theirs != nullptr && own != nullptr && values == bytes_of(earlier, *own) &&
        marks_[own - own_.manifest->entries().data()] == mark_of(buffers[i].tensor)) {
      differences.owed.emplace_back(&buffers[i], theirs);
    } else {
      differences.any_changed = true;
    }
  }
  return differences;
}

bool Buffers::take_together(const List& buffers, bool wanted) {
  std::vector<std::uint8_t> wants(channel_->members().size());
  wants[rank()] = wanted ? 1 : 0;
  channel_->allreduce_or<std::uint8_t>(wants);
  const auto source =
      static_cast<int>(wants.rend() - std::find(wants.rbegin(), wants.rend(), 1)) - 1;
  if (source < 0) return false;
  advance();  // past the messages that rank 0 has sent alone
  share(buffers, source, true);
  if (wanted && source != rank()) take_all(buffers, source);
  return true;
}

void Buffers::share(const List& buffers, int source, bool with_manifest) {
  remember(buffers, snapshot(buffers));
  const bool sends = rank() == source;
  if (with_manifest) {
    const std::string text = channel_->broadcast(sends ? manifest_->encode() : "", source);
    shared_ = sends ? manifest_ : std::make_shared<Manifest>(text);
  }
  copy_ = sends ? own_
                : Snapshot{shared_, at::empty({static_cast<std::int64_t>(shared_->bytes())},
                                              own_.bytes.options())};
  broadcast_in_place(*channel_, copy_.bytes, source);
  peers_have_copy_ = true;
  departures_ = 0;
}

// A peer with fewer forwards skips messages, so it may lack what they carried.
void Buffers::advance() {
  ++period_;
  peers_have_copy_ = false;
  if (rank() != 0) mailbox_.discard_before(period_);
}

void Buffers::on_round_open() {
  advance();
  if (rank() == 0) mailbox_.announce(period_);
}

void Buffers::on_round_abandoned() {
  if (rank() == 0) mailbox_.announce(period_ + 1);
}

void Buffers::set_flags(Flags& flags, const List& buffers, int source) {
  flags.set(RoundFlag::buffers);
  if (rank() == source && !shared_->describes(buffers)) flags.set(RoundFlag::buffers_changed);
  if (!mismatch_.empty()) flags.set(RoundFlag::buffers_differ);
}

void Buffers::renew_copy(const Flags& flags, const List& buffers, int source) {
  if (flags.has(RoundFlag::buffers_differ)) {
    throw_first_difference(*channel_, std::exchange(mismatch_, {}));
  }
  share(buffers, source, flags.has(RoundFlag::buffers_changed));
}

}  // namespace brigade::ddp
