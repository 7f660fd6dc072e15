// The ranks that average their gradients together, and how they find each other.
#pragma once

#include <brigade/types.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace brigade {

struct Group;

// A key-value store that every rank reaches. It is used only while a reducer is being made.
class BRIGADE_API Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  // The value, or nothing if no rank has set it yet. It must not wait.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

// How long to wait for a peer. Without a value: BRIGADE_TIMEOUT, or else 30 minutes.
using Timeout = std::optional<std::chrono::milliseconds>;

// A cheap handle: copies share one group. <brigade/mpi.h> makes one from an MPI_Comm.
class BRIGADE_API Communicator {
 public:
  // For ranks on one host. Give each communicator a store, or a key prefix, of its own. Keys that
  // an earlier run has left there do no harm.
  Communicator(std::shared_ptr<Store> store, int rank, int size, Timeout timeout = {});
  explicit Communicator(std::shared_ptr<Group> group);  // for brigade's own use

  int rank() const;
  int size() const;

 private:
  friend class Reducer;
  std::shared_ptr<Group> group_;
};

}  // namespace brigade
