// Collectives on ordinary memory, staged through the pipeline's ring of shared buffers.
#pragma once

#include <memory>

#include "transport/payload.h"
#include "transport/shm/pipeline.h"

namespace brigade::shm {

// For Pipeline::submit(). Making a task cannot fail.
std::shared_ptr<Task> make_task(const Pipeline& pipeline, const Header& header, Arrays arrays);

}  // namespace brigade::shm
