// A group's collectives between hosts: shared memory within each, and a network between them. The
// buckets and the torch backend both run theirs here. pass.h shows how.
//
// It is for one thread at a time, but for abort(). After a failure it cannot be used.
#pragma once

#include <memory>
#include <string>

#include "transport/group.h"
#include "transport/hierarchical/pass.h"

namespace brigade::hierarchical {

class Hosts {
 public:
  // Collective. Without a `node` every rank counts as a host.
  Hosts(Group& group, std::unique_ptr<shm::Node> node);

  // "mpi", or "shm within 4 hosts and mpi between them".
  const std::string& name() const { return name_; }
  // Its name in the trace.
  std::string carrier() const { return node_ ? "hierarchical" : name_; }
  const Topology& topology() const { return topology_; }

  // Returns when this rank has its results, and no longer uses the payload's memory. A failure
  // becomes the `fault`, and the peers are told of it. Setting that ends the call.
  void run(const Header& header, Payload& payload, const WaitPolicy& wait_policy, Fault& fault);
  // Tells this host's other ranks that this one has failed.
  void abort(const std::exception_ptr& error);

 private:
  void learn_hosts(const Membership& members);
  void give_up(const Payload& payload, const std::exception_ptr& error);

  const std::unique_ptr<shm::Node> node_;
  std::string name_;
  Topology topology_;
  Limits limits_;
  Buffers buffers_{node_.get()};
  std::unique_ptr<Rail> rail_;
};

}  // namespace brigade::hierarchical
