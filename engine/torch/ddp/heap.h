// Tunes glibc's malloc for a model on CPUs. Any thread may call these, and neither fails.
#pragma once

#include <cstddef>
#include <memory>

namespace brigade::ddp {

// The swap frees gradients during backward, and glibc would hand their pages to the kernel, only to
// fault them in again for the next layer. That costs as much as averaging them. This has it keep
// `bytes` of freed memory for reuse, in the whole process, unless the user has tuned malloc. Once
// every handle that this returns is gone, the limits go back into the range of glibc's own.
std::shared_ptr<void> keep_freed_memory(std::size_t bytes);

// Small allocations that live long cut the freed gradients' memory into pieces that glibc neither
// reuses nor returns. Each time the heap has grown by the size that is kept, this returns its free
// pages. In a steady job it does nothing.
void trim_grown_heap();

}  // namespace brigade::ddp
