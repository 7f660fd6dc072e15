// Rank 0's side of one wrapper's buffers: what it puts into a message or an answer.
//
// Large buffers, such as masks and tables, are mostly equal on all ranks already. So a message has
// only their digest, and their values stay here until the round ends, for a rank that asks.
//
// Any thread may call it, without the GIL.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "torch/ddp/snapshot.h"
#include "torch/ddp/walk.h"

namespace brigade::ddp {

// A module's buffers, in two lists that are in the order of their names.
struct BySize {
  explicit BySize(const std::vector<NamedTensor>& buffers);
  std::vector<NamedTensor> small;
  std::vector<NamedTensor> large;
};

// The body of a message.
struct BufferValues {
  static BufferValues decode(const std::string& body);
  std::string encode() const;

  std::string small;   // an encoded Snapshot
  std::string large;   // the same, or else empty
  std::string digest;  // of the large ones, if they were left out
};

class BufferSource {
 public:
  using List = std::vector<NamedTensor>;
  // Gives the module as it is now. It takes the GIL.
  using Walk = std::function<std::optional<ModuleState>()>;

  explicit BufferSource(Walk walk) : walk_(std::move(walk)) {}

  // On the thread that starts a forward.
  std::string at_forward(const List& buffers);
  // The large buffers that messages have left out, as an encoded Snapshot.
  std::string left_out();
  void on_round_end();

  // For a rank that cannot wait for a forward. Empty if the wrapper is gone.
  std::string as_they_are();
  // The same, as the wrapper goes. From then on no thread takes the GIL here.
  std::string last_values(const List& buffers);

 private:
  struct Kept {
    std::string digest;
    Snapshot values;
  };

  std::string read(const List& buffers);
  std::optional<c10::Stream> side_stream(c10::Device device);

  const Walk walk_;
  std::recursive_mutex walking_;  // the walk may free the wrapper
  bool gone_ = false;

  std::mutex mutex_;
  std::optional<Kept> kept_;
  std::optional<c10::Stream> script_stream_;  // of the latest forward, on a GPU
  std::optional<c10::Stream> side_stream_;
  std::shared_ptr<void> marking_;   // see mark_collectives()
  std::atomic<bool> stuck_{false};  // the script's stream was found to be, in this round
};

}  // namespace brigade::ddp
