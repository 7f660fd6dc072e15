// Gives each rank the buffers that stock DDP would: rank 0's, as a forward starts.
//
// Stock broadcasts them there, so every rank must run every forward. Here rank 0 sends them through
// a mailbox, and does not wait. Another rank waits for the message of rank 0's forward with the
// same number, or of a later one. Rank 0 may never run such a forward, so a rank that has waited
// for a moment asks how far rank 0 is (progress.h). It then asks for the buffers as they are, if
//
//   - rank 0 has entered an operation that this rank has not called, and so is waiting for it, or
//   - the watchdog is about to warn of the wait.
//
// As rank 0 drops its wrapper or ends, it sends a last message, which serves all later forwards.
#pragma once

#include <memory>

#include "torch/ddp/buffer_source.h"
#include "torch/ddp/mailbox.h"
#include "torch/ddp/participant.h"

namespace brigade::ddp {

// For one thread at a time. Each call takes the module's buffers as they are then, in the order of
// their names. None changes a buffer's version.
class Buffers final : public Participant {
 public:
  using List = std::vector<NamedTensor>;
  // Gives the names of this rank's process groups.
  using Groups = std::function<std::vector<std::string>()>;

  // Collective.
  Buffers(const TorchStore& store, const Membership& members, BufferSource::Walk walk,
          Groups groups);
  // For a copy of the wrapper. It makes no call to a peer.
  Buffers(const Buffers& original, BufferSource::Walk walk);

  // As a forward starts, rank 0 sends its buffers and the others overwrite theirs. Call it if the
  // forward `trains`, or if the buffers are `wanted`, which means that stock would broadcast now.
  // A training forward throws a PeerError if rank 0 has died.
  void take(const List& buffers, bool wanted, bool trains);
  // Whether this rank has validated alone. Stock's rule then no longer agrees with rank 0's on when
  // to broadcast, so take() must see every forward. Any thread may ask.
  bool has_run_alone() const { return ran_alone_; }
  // Collective, for Join, where the source is the highest rank that wants the buffers. False if no
  // rank does. The buffers travel on the device of the first bucket.
  bool take_together(const Replica& replica, const List& buffers, bool wanted);
  // For when the wrapper is dropped. Any thread may call it.
  void leave(const List& buffers);

  void on_open(Replica& replica) override;
  void on_flush(const Close& close) override;
  void on_flags(const Close& close) override;
  // Collective. Throws a MismatchError if some rank's buffers were not like the source's in a
  // training forward.
  void verify_step(const Close& close) override;

 private:
  struct Family;

  void count(bool trains);
  std::optional<Message> await(bool trains);
  bool is_behind() const;
  void apply(const Message& message, const List& buffers, bool trains);
  void restore(const Snapshot& values, const List& buffers, int source, bool trains);

  const std::shared_ptr<Family> family_;
  std::shared_ptr<BufferSource> source_;  // on rank 0
  ForwardId forward_;                     // the latest
  std::string mismatch_;                  // why a forward could not take all the buffers

  // On rank 0: it has validated since its last training forward, and its peers may not have.
  bool has_validated_ = false;

  // On the other ranks.
  std::string report_;     // of rank 0's progress, when it was last asked
  bool answered_ = false;  // the last values came as an answer, and not from a forward
  std::atomic<bool> ran_alone_{false};
  // Set while rank 0 is overdue: whether the forward that waited that long was a training forward.
  std::optional<bool> overdue_;
  bool warned_of_loss_ = false;
};

}  // namespace brigade::ddp
