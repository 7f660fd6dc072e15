// Tunes glibc's malloc for a model on CPUs. The settings hold for the whole process.
#pragma once

#include "torch/ddp/participant.h"

namespace brigade::ddp {

class HeapTuning final : public Participant {
 public:
  // Once no wrapper keeps freed memory, malloc's limits go back into the range of glibc's own.
  ~HeapTuning() override;

  // The swap frees gradients during backward, and glibc would hand their pages to the kernel, only
  // to fault them in again for the next layer. That costs as much as averaging them. So this has
  // glibc keep as much freed memory as the buckets hold, unless the user has tuned malloc.
  void on_connect(Replica& replica) override;
  // Small allocations that live long cut the freed gradients' memory into pieces that glibc neither
  // reuses nor returns. Each time the heap has grown by the size that is kept, this returns its
  // free pages. In a steady job it does nothing.
  void on_step(const Close& close) override;

 private:
  bool keeps_memory_ = false;
};

}  // namespace brigade::ddp
