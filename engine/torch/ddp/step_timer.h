// Times a wrapper's rounds for monitor::Timings, whose laps travel with the flags.
#pragma once

#include <optional>

#include "monitor/timings.h"
#include "torch/ddp/participant.h"

namespace brigade::ddp {

class StepTimer final : public Participant {
 public:
  // Null until the wrapper has connected.
  const monitor::Timings* timings() const { return timings_ ? &*timings_ : nullptr; }

  void on_connect(Replica& replica) override { timings_.emplace(replica.channel); }
  void on_disconnect() override { timings_.reset(); }
  std::size_t extra_bytes(const Replica& replica) const override {
    return monitor::Timings::bytes_per_rank * replica.channel->members().size();
  }
  void on_open(Replica& replica) override { mark(replica, &monitor::Laps::open); }
  void on_flush(const Close& close) override;
  void on_flags(const Close& close) override;

 private:
  void mark(const Replica& replica, void (monitor::Laps::*point)(Device&, Stream));

  std::optional<monitor::Timings> timings_;
};

}  // namespace brigade::ddp
