// One NCCL communicator, whose calls all have a deadline.
//
// It is a blocking one, since a non-blocking one starts a thread for every call. NCCL waits for its
// peers in three places: as it starts, as it connects the algorithm for a kind of call that it has
// not seen, and as it is freed. Those run on a thread of their own, which the caller can give up
// on. All other calls only queue a kernel, and are made directly, unless
// CUDA_LAUNCH_BLOCKING makes them wait too.
//
// One thread at a time may make calls. Any thread may check() and abort().
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <tuple>

#include "device/cuda/device.h"
#include "transport/group.h"
#include "transport/nccl/library.h"

namespace brigade::nccl {

class Communicator {
 public:
  // All that NCCL chooses an algorithm by: the call's name, its count, and its type and
  // operator, or its root.
  using Kind = std::tuple<std::string_view, std::size_t, int>;
  // It may outlive the caller, so it must own all that it uses.
  using Call = std::function<ncclResult_t(const Library&, ncclComm_t&)>;

  // `where` names the rank in errors.
  Communicator(Library library, std::shared_ptr<cuda::Gpu> gpu, WaitPolicy wait_policy,
               std::string where);

  // Collective. Every rank passes the same `id`.
  void start(const Group& group, const ncclUniqueId& id);
  // Returns once NCCL has queued its kernel. Throws NCCL's error, or the GPU's fault.
  void call(const Kind& kind, const Call& call);
  // Throws if NCCL has met an error in the background.
  void check();
  // For when the GPU's fault is set. It frees the streams that are stuck in a collective. If a
  // thread is inside NCCL, that is not safe, and happens as the thread comes out. Returns false if
  // it stays there and holds the program up: it is the caller of call(), as behind a full queue of
  // launches, or there are `unfinished` kernels, which only the abort would end.
  bool abort(bool unfinished);

 private:
  struct Handle;

  std::shared_ptr<Handle> handle();
  bool settled(std::string_view what, ncclResult_t result, Handle& handle) const;

  const std::shared_ptr<cuda::Gpu> gpu_;
  const WaitPolicy wait_policy_;
  const std::string where_;
  const bool launches_block_ = environment_variable("CUDA_LAUNCH_BLOCKING") == "1";
  std::set<Kind> seen_;
  std::mutex caller_inside_;  // held during a call that is made directly

  std::mutex mutex_;
  std::shared_ptr<Handle> handle_;  // null after the abort
};

}  // namespace brigade::nccl
