// Collectives on contiguous host tensors. Each returns when it has finished.
//
// Only the thread whose turn it is in the queue calls them. One that fails throws, and sets the
// fault of the channel or of the links.
#pragma once

#include <chrono>
#include <vector>

#include "torch/backend/operators.h"
#include "torch/gloo.h"
#include "transport/channel.h"

namespace brigade::backend {

using Tensors = std::vector<at::Tensor>;

// A contiguous tensor as a row of bytes, which Gloo moves whatever the type.
at::Tensor as_bytes(const at::Tensor& tensor);
Tensors as_bytes(Tensors tensors);

// What one rank sends to another in an all-to-all.
struct Share {
  std::int64_t count = 0;
  at::ScalarType type{};
};
using Shares = std::vector<Share>;

// The means for one operation of a group. Those that training spends its time in go over the
// channel, and the rest over Gloo. A list has a tensor for each rank, all of one size unless
// stated.
class Collectives {
 public:
  // Errors call the operation by its `name`. A failure in Gloo becomes the `fault`.
  Collectives(Channel& channel, const Gloo& gloo, trace::OpLog& gloo_log, Fault& fault,
              const char* name, std::chrono::milliseconds timeout)
      : channel_(channel),
        gloo_(gloo),
        op_log_(gloo_log),
        fault_(fault),
        name_(name),
        timeout_(timeout) {}

  // For a reduce, the ranks also check that they mean the same `root`.
  void allreduce(const at::Tensor& data, Operator op, std::optional<int> root = {});
  // In these two, inputs and outputs may overlap in any way.
  void reduce_scatter(const Tensors& inputs, const at::Tensor& output, Operator op);
  void allgather(const at::Tensor& input, const Tensors& outputs);
  void broadcast(const at::Tensor& data, int root);
  void barrier() { announce({OpKind::barrier, 0}); }

  // Only the root's `data` changes.
  void reduce(const at::Tensor& data, Operator op, int root);
  void sparse_sum(const at::Tensor& data);
  void gather(const at::Tensor& input, const Tensors& outputs, int root);
  void scatter(const Tensors& inputs, const at::Tensor& output, int root);
  // The shares go to each rank and come from it, and lie in order in `input` and `output`. A
  // sender and a receiver that disagree on one are a MismatchError on all ranks.
  void all_to_all(const at::Tensor& input, const Shares& sent, const at::Tensor& output,
                  const Shares& received);

 private:
  // Fills in the `arrays` from the tensors.
  void run(const Header& header, Arrays arrays, const Tensors& inputs, const Tensors& outputs);
  // The ranks meet, and compare their calls. Gloo checks nothing, so this comes before its own.
  void announce(const Header& header) { channel_.run(header, {}, timeout_); }
  template <class Options>
  Options options() const;
  // The operation is recorded with the size and type of `like`, and `note` after those.
  void finish(c10::intrusive_ptr<c10d::Work> work, const at::Tensor& like,
              std::string_view note = {});
  std::string rooted(int root) const;
  void compare_shares(const Shares& sent, const Shares& received);
  // Every rank's numbers, one rank after another.
  std::vector<std::int64_t> allgather_numbers(std::vector<std::int64_t> mine);

  Channel& channel_;
  const Membership& members_ = channel_.members();
  const Gloo& gloo_;
  trace::OpLog& op_log_;
  Fault& fault_;
  const char* name_;
  const std::chrono::milliseconds timeout_;
};

}  // namespace brigade::backend
