// All of brigade. The CMake target defines BRIGADE_HAS_MPI if the library was built with MPI.
#pragma once

#include <brigade/buffer.h>
#include <brigade/communicator.h>
#include <brigade/error.h>
#include <brigade/monitor.h>
#include <brigade/optimizer.h>
#include <brigade/reducer.h>
#include <brigade/types.h>

#if defined(BRIGADE_HAS_MPI)
#include <brigade/mpi.h>
#endif
