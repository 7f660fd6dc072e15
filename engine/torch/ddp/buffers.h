// Gives each rank the buffers that stock DDP would: rank 0's, as a forward starts.
//
// Stock broadcasts them there, so every rank must run every forward. Here rank 0 sends them through
// a mailbox, and does not wait for its peers. Each of them reads one message in each training
// forward. When rank 0's round opens, it also unblocks any peer that has run more forwards than it
// has, and waits for a message that would never come.
//
// Any other forward may be a validation that one rank runs alone, so it must not wait. It takes
// rank 0's buffers from a private copy, which the close of each round renews. That copy also keeps
// most messages short: they only say that nothing has changed.
//
// If rank 0 is gone or does not come, a training forward throws the mailbox's error.
#pragma once

#include <memory>

#include "bucket/flags.h"
#include "torch/ddp/mailbox.h"
#include "torch/ddp/snapshot.h"

namespace brigade::ddp {

// For one thread at a time. Each call takes the module's buffers as they are then, in the order of
// their names. None changes a buffer's version.
class Buffers {
 public:
  using List = std::vector<NamedTensor>;

  // Collective. The copies are kept on `device`.
  Buffers(std::shared_ptr<Channel> channel, const TorchStore& store, DeviceId device,
          const List& buffers);

  // For a training forward. If stock would not broadcast there, the buffers are not `wanted`. They
  // are still taken if take_copy() has left this rank with other values than rank 0.
  void take_fresh(const List& buffers, bool wanted);
  // For a forward that must not wait. It leaves alone what this rank has changed since the copy
  // came.
  void take_copy(const List& buffers);
  // The values that take_copy() would write, under their buffers' names.
  List owed(const List& buffers);
  // Collective, for Join, where the source is the highest rank that wants them. False if none does.
  bool take_together(const List& buffers, bool wanted);

  // A round's steps, in order. `source` is the rank whose buffers the copies are to hold.
  void on_round_open();
  // One of these two. A forward inside a peer's backward may be waiting for the second.
  void set_flags(Flags& flags, const List& buffers, int source);
  void on_round_abandoned();
  // Once the ranks have exchanged their flags.
  void on_round_end() { advance(); }
  // Collective, if the round went well. Throws a MismatchError if some rank's buffers were not like
  // the source's in a forward.
  void renew_copy(const Flags& flags, const List& buffers, int source);

 private:
  // Enough to tell that a buffer was replaced or written to, even with the values that it had.
  struct Mark {
    Identity tensor;
    std::int64_t version;
    bool operator==(const Mark&) const = default;
  };

  // How a rank's buffers differ from the copy.
  struct Differences {
    std::vector<std::pair<const NamedTensor*, const Manifest::Entry*>> owed;
    bool any_changed = false;  // by this rank, since the copy came
  };

  int rank() const { return channel_->members().rank; }
  static Mark mark_of(const at::Tensor& buffer);
  Snapshot snapshot(const List& buffers);
  void remember(const List& buffers, Snapshot values);
  Differences compare(const List& buffers);
  void send(const List& buffers);
  void take_all(const List& buffers, int source);
  void share(const List& buffers, int source, bool with_manifest);
  void advance();

  std::shared_ptr<Channel> channel_;
  Device& device_;
  Mailbox mailbox_;
  std::int64_t period_ = 0;  // of the mailbox; a round's opening and its end each start one

  std::shared_ptr<const Manifest> manifest_;  // of this rank's buffers, when they were last read
  std::shared_ptr<const Manifest> shared_;    // the last that all ranks were given
  Snapshot copy_;
  bool peers_have_copy_ = false;  // on rank 0: any that reads the next message has the same `copy_`
  // This rank's own buffers when the copy came, or was last taken.
  Snapshot own_;
  std::vector<Mark> marks_;
  // A digest of the buffers after each take_copy() that left them unlike the copy, or 0. Rank 0
  // sends its own as a message's kind: a peer that has the same has missed nothing.
  std::int64_t departures_ = 0;
  std::string mismatch_;  // why a forward could not take them all
};

}  // namespace brigade::ddp
