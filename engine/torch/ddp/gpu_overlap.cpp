#include "torch/ddp/gpu_overlap.h"

#include <utility>

#include "torch/ddp/gpu_calls.h"

namespace brigade::ddp {

void GpuOverlap::on_connect(Replica& replica) {
  overlap_ = Overlap(gpu_collectives, replica.channel->members().log);
}

// A communication hook's collectives are torch's own, so it is as safe as under torch's wrapper.
void GpuOverlap::on_enter(const Replica& replica, std::function<bool()> waits_for_turn) {
  waits_for_turn_ = std::move(waits_for_turn);
  decision_ = {};
  if (!replica.channel->has_gpus() || replica.channel->members().size() == 1) return;
  decision_ = overlap_.decide(replica.comm_hook || replica.owner.static_graph().value_or(false));
}

bool GpuOverlap::holds_buckets() {
  if (decision_.launch == Launch::at_the_close) return true;
  if (!decision_.at_start || !waits_for_turn_ || !waits_for_turn_()) return false;
  overlap_.tell("a model that was wrapped later has yet to send its gradients",
                "Wrap models in the order of the forward.");
  return true;
}

void GpuOverlap::on_flush(const Close& close) {
  if (overlap_.saw_collectives(decision_)) close.flags.set(RoundFlag::other_collectives);
}

void GpuOverlap::on_flags(const Close& close) {
  const Flags& flags = close.flags;
  if (flags.is_joint_step()) overlap_.learn(flags.has(RoundFlag::other_collectives));
  if (!flags.any_failed() || !decision_.at_start) return;
  Channel& channel = *close.replica.channel;
  if (overlap_.in_step(*decision_.at_start, close.replica.owner.groups(), channel)) return;

  // Some GPU waits in a collective that a failed rank never made. If the script went on, that
  // rank's next collective would be taken for the missing one.
  const Membership& members = channel.members();
  const std::string message = cat(
      "backward failed on ", members.describe(flags.failed_ranks()),
      " and skipped GPU collectives that other ranks have begun, as SyncBatchNorm's. torch's NCCL "
      "groups have been aborted, so the job cannot go on. See the error on that rank.");
  close.replica.owner.abort_collectives();
  if (!flags.has_failed(members.rank)) throw PeerError(message);
  members.log.error(message);  // this rank's own error is on its way to the script
}

}  // namespace brigade::ddp
