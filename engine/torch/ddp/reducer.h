// Runs the engine's rounds from autograd's hooks.
//
// A forward arms it. A round opens at the first armed gradient, or when a backward that accumulates
// crosses an output of the wrapper, and it closes when that backward ends. Hooks only hand
// gradients over early, so that buckets overlap with backward: whatever `.grad` they have not
// passed on is picked up at the close.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "bucket/overlap.h"
#include "monitor/round_log.h"
#include "torch/ddp/comm_hook.h"
#include "torch/ddp/model.h"

namespace brigade::ddp {

// Thread-safe. Call it without the GIL.
class AutogradReducer final : public Listener,
                              public std::enable_shared_from_this<AutogradReducer> {
 public:
  explicit AutogradReducer(std::unique_ptr<Model> model);

  // Collective. Opens the channel, overwrites `state` with rank 0's, and makes the plan.
  void connect(std::shared_ptr<Group> group, const std::vector<NamedTensor>& state,
               Overlap::Lookout lookout);
  // Collective, between rounds. The tensors are in the order of their names.
  void broadcast(const std::vector<NamedTensor>& tensors, int root);

  bool tracks(const std::vector<at::Tensor>& parameters);
  // For a module that has changed. If the plan no longer fits, the next close makes another.
  void track(std::unique_ptr<Model> model);
  void set_comm_hook(CommHook hook);
  // Between rounds, on all ranks alike. While there is a log, rounds take statistics for it.
  void observe(const std::shared_ptr<monitor::RoundLog>& log, double eps);
  void unobserve(const std::shared_ptr<monitor::RoundLog>& log);

  // `buffers` are to be broadcast at the close.
  void arm(const std::vector<at::Tensor>& outputs, std::vector<NamedTensor> buffers);
  void disarm();
  // Compares the ranks' parameters at the close of every so many rounds. Zero is never.
  void check_replicas_every(std::uint64_t rounds) { check_every_ = rounds; }
  bool armed() const { return armed_; }

  // Under Join: the next round's divisor, and whose buffers it broadcasts.
  struct Attendance {
    int divisor = 1;
    int root = 0;
  };
  void set_attendance(Attendance attendance);
  // Takes part in one round with no gradients, for a rank that has joined.
  void serve(std::vector<NamedTensor> buffers);

  // The names in each bucket, in the order of launch.
  std::vector<std::vector<std::string>> buckets();
  // Nothing before connect().
  std::optional<ReducerPlan> plan();
  // The name of what carries a parameter's gradient, after connect().
  std::string transport(const at::Tensor& parameter);
  std::uint64_t rounds() const { return rounds_; }

  void before_accumulation(std::size_t parameter) override;
  void after_accumulation(std::size_t parameter) override;
  void on_output(bool accumulates, bool keeps_graph) override;
  bool engaged() const override {
    return armed_ || phase_ != Phase::idle || token_.use_count() > 1;
  }
  void flush(bool abandon) override;
  void finish() override;
  std::uint64_t order() const override { return order_; }

 private:
  enum class Phase : std::uint8_t { idle, open, flushed };
  using Selection = std::vector<Tracked*>;

  void open();
  void start_engine_round();
  void recover();
  void hand_over(Tracked& parameter, bool shared);
  void swap_released(const Tracked* except);
  void submit(const Selection& parameters, bool abandon);
  std::vector<int> settle(const Selection& parameters);
  void deliver(Tracked& parameter);
  void close();
  void check_for_drift();
  Selection all();

  std::recursive_mutex mutex_;  // a communication hook may call back
  std::unique_ptr<Model> model_;
  Buffers buffers_;
  std::optional<CommHook> comm_hook_;
  std::vector<std::shared_ptr<monitor::RoundLog>> logs_;
  double eps_ = 0;
  std::vector<Tracked*> released_;  // by the engine, and not yet swapped
  std::shared_ptr<Channel> channel_;
  std::unique_ptr<BucketReducer> engine_;
  Overlap overlap_;
  std::uint64_t order_ = 0;
  pid_t process_;

  std::atomic<bool> armed_{false};
  std::shared_ptr<void> token_ = std::make_shared<char>();  // shared with the outputs' hooks
  std::atomic<Phase> phase_{Phase::idle};
  std::atomic<std::uint64_t> rounds_{0};
  std::uint64_t check_every_ = 0;
  // Of the open round.
  std::optional<Attendance> attendance_;
  bool serving_ = false;
  bool abandoned_ = false;
  std::exception_ptr refusal_;  // why a gradient could not be handed over
};

}  // namespace brigade::ddp
