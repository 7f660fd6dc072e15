#pragma once

#include "transport/header.h"

namespace brigade::hierarchical {

// What the waits of one operation need.
struct Waits {
  const Header& header;
  WaitPolicy policy;
  Fault& fault;
};

}  // namespace brigade::hierarchical
