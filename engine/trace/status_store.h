// Where ranks leave notes for each other, apart from every transport.
#pragma once

#include <brigade/communicator.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace brigade::trace {

// The cell for a status request (diagnosis_group.h) or a request for dumps (dump_request.h).
constexpr int request_cell = 0;

// Numbered cells for one note each. Thread-safe, and no call waits for more than a few seconds.
class StatusStore {
 public:
  virtual ~StatusStore() = default;
  virtual void post(int cell, const std::string& note) = 0;
  // A cell that has no note gives an empty string. Returns nothing if the status store is out of
  // reach.
  virtual std::optional<std::vector<std::string>> read(std::span<const int> cells) = 0;
};

// Shared memory with no name, for the ranks of one host. It outlives the rank that made it.
class HostStatusStore final : public StatusStore {
 public:
  // Both return null if the system refuses. open() takes the address of a status store that still
  // exists.
  static std::unique_ptr<HostStatusStore> create(const std::string& token, int cells);
  static std::unique_ptr<HostStatusStore> open(const std::string& token, const std::string& address,
                                               int cells);

  // The status stores that a process has open. Only the first cell of each can be used.
  static std::vector<std::unique_ptr<HostStatusStore>> of_process(int pid);

  HostStatusStore(int descriptor, std::size_t cell_bytes)
      : descriptor_(descriptor), cell_bytes_(cell_bytes) {}
  HostStatusStore(const HostStatusStore&) = delete;
  HostStatusStore& operator=(const HostStatusStore&) = delete;
  ~HostStatusStore() override;

  std::string address() const;
  void post(int cell, const std::string& note) override;
  std::optional<std::vector<std::string>> read(std::span<const int> cells) override;

 private:
  std::string note_at(int cell) const;

  int descriptor_;
  std::size_t cell_bytes_;
};

// A status store for ranks on any host, in the job's `store`. That store must allow calls from any
// thread, one at a time.
std::unique_ptr<StatusStore> job_status_store(std::shared_ptr<Store> store,
                                              const std::string& token);

}  // namespace brigade::trace
