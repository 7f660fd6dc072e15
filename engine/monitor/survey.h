// Statistics of tensors that no bucket carries: parameters, moments, activations, and the
// gradients of a model that another library averages.
//
// A row that is not in the table is a UsageError. An error on a GPU is thrown when the figures are
// taken.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "device/device.h"
#include "kernels/cpu/moments.h"

namespace brigade::monitor {

// The statistics of values that were each `scale` times too large.
Statistics unscaled(Statistics statistics, double scale);

// A table whose rows add up all that is measured into them. Thread-safe.
class Survey {
 public:
  struct Values {
    std::size_t row = 0;
    const void* data = nullptr;
    DType type{};
    std::size_t count = 0;
  };
  struct State {
    std::size_t row = 0;
    Moments moments;
  };
  // Where the tensors are. Later work on the stream may reuse their memory, and on the host the
  // caller may reuse it as soon as add() returns.
  struct Where {
    std::shared_ptr<Device> device;  // null: the host
    Stream stream = nullptr;
    int threads = 1;  // of the host; the figures do not depend on it
  };

  // On a GPU the values derived from moments pass through three arrays of `scratch_bytes`.
  Survey(std::size_t rows, double eps, std::size_t scratch_bytes = 16 << 20)
      : eps_(eps), scratch_bytes_(scratch_bytes), values_(rows) {}

  void add(std::span<const Values> tensors, double scale, const Where& where);
  void add(std::span<const State> states, const Where& where);
  // For moments that were measured as they were written.
  void add(std::size_t row, const MomentStatistics& figures);
  void clear(std::size_t row);
  // Adds empty rows until there are so many.
  void grow(std::size_t rows);

  // These wait for the devices, and leave the table empty.
  std::vector<Statistics> take_values();
  std::vector<MomentStatistics> take_states();

 private:
  // What to do to the table once a device has passed an event.
  struct Pending {
    EventPtr event;
    std::function<void()> apply;
  };

  void check(std::size_t row) const;
  void queue(const std::vector<Values>& tensors, double scale, const Where& where);
  void queue(const State& state, const Where& where);
  void settle(bool wait);

  double eps_;
  std::size_t scratch_bytes_;
  std::mutex mutex_;
  std::vector<Statistics> values_;
  std::vector<MomentStatistics> states_;  // empty until one is added
  std::deque<Pending> pending_;
  std::map<std::pair<DeviceId, Stream>, std::shared_ptr<std::byte>> scratch_;
};

}  // namespace brigade::monitor
