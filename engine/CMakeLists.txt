# All of the engine but MPI and torch, with its internal headers.
add_library(brigade_engine STATIC
  bucket/api.cpp
  bucket/bucket.cpp
  bucket/cost.cpp
  bucket/layout.cpp
  bucket/leases.cpp
  bucket/overlap.cpp
  bucket/plan.cpp
  bucket/planner.cpp
  bucket/precision.cpp
  bucket/profile.cpp
  bucket/reducer.cpp
  bucket/refit.cpp
  bucket/round.cpp
  bucket/saved_plan.cpp
  bucket/tensor_index.cpp
  bucket/tuner.cpp
  core/encoding.cpp
  core/caller.cpp
  core/environment.cpp
  core/launcher.cpp
  core/log.cpp
  core/membership.cpp
  core/process.cpp
  core/rendezvous.cpp
  core/system.cpp
  core/text.cpp
  core/thread_pool.cpp
  core/token.cpp
  core/wait.cpp
  device/host.cpp
  monitor/folder.cpp
  monitor/laps.cpp
  monitor/round_log.cpp
  monitor/spikes.cpp
  monitor/stats_form.cpp
  monitor/stored_run.cpp
  monitor/stragglers.cpp
  monitor/survey.cpp
  monitor/table.cpp
  monitor/timings.cpp
  optimizer/agreement.cpp
  optimizer/api.cpp
  optimizer/arena.cpp
  optimizer/host_worker.cpp
  optimizer/schedule.cpp
  optimizer/state.cpp
  optimizer/step.cpp
  optimizer/tensor.cpp
  optimizer/updater.cpp
  trace/deadlock.cpp
  trace/deadlock_search.cpp
  trace/diagnosis.cpp
  trace/diagnosis_group.cpp
  trace/dump_folder.cpp
  trace/dump_request.cpp
  trace/range.cpp
  trace/recorder.cpp
  trace/ring.cpp
  trace/state.cpp
  trace/status_store.cpp
  trace/trouble.cpp
  trace/watch.cpp
  trace/watchdog.cpp
  transport/array_collectives.cpp
  transport/channel.cpp
  transport/codec.cpp
  transport/communicator.cpp
  transport/group.cpp
  transport/header.cpp
  transport/hierarchical/buffers.cpp
  transport/hierarchical/cells.cpp
  transport/hierarchical/pass.cpp
  transport/hierarchical/rail.cpp
  transport/hierarchical/schedule.cpp
  transport/hierarchical/transport.cpp
  transport/launch_order.cpp
  transport/network.cpp
  transport/op_tracker.cpp
  transport/payload.cpp
  transport/shm/collectives.cpp
  transport/shm/control_block.cpp
  transport/shm/fd_exchange.cpp
  transport/shm/fused_pass.cpp
  transport/shm/helper.cpp
  transport/shm/node.cpp
  transport/shm/pipeline.cpp
  transport/shm/placement.cpp
  transport/shm/segment.cpp
  transport/shm/transport.cpp
  transport/transport.cpp
)
target_include_directories(brigade_engine PUBLIC .)
target_link_libraries(brigade_engine
  PUBLIC brigade_kernels Threads::Threads
  PRIVATE brigade_warnings nlohmann_json::nlohmann_json spdlog::spdlog)
# None of this runs often enough to be worth the time that optimising it takes.
set_source_files_properties(
  core/encoding.cpp monitor/folder.cpp monitor/stored_run.cpp monitor/table.cpp
  bucket/saved_plan.cpp trace/diagnosis_group.cpp trace/diagnosis.cpp trace/state.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

if(BRIGADE_HAS_CUDA)
  target_sources(brigade_engine PRIVATE
    device/cuda/device.cpp
    device/cuda/host_copier.cpp
    device/cuda/runtime.cpp
    optimizer/gpu_arena.cpp
    optimizer/gpu_worker.cpp
    transport/nccl/communicator.cpp
    transport/nccl/library.cpp
    transport/nccl/self_check.cpp
    transport/nccl/transport.cpp
    transport/nccl/wire.cpp
    transport/staged/gpu_wire.cpp
    transport/staged/transport.cpp)
  target_include_directories(brigade_engine SYSTEM PUBLIC ${BRIGADE_NCCL_INCLUDE_DIR})
  target_compile_definitions(brigade_engine PUBLIC BRIGADE_HAS_CUDA)
  set_source_files_properties(transport/nccl/library.cpp PROPERTIES
    COMPILE_DEFINITIONS BRIGADE_NCCL_LIBRARY="${BRIGADE_NCCL_AT_RUN_TIME}")
  target_link_libraries(brigade_engine PUBLIC brigade_cuda_kernels ${CMAKE_DL_LIBS})
endif()

# Apart, so that the Python package can be imported where libmpi is missing.
if(BRIGADE_HAS_MPI)
  add_library(brigade_mpi STATIC
    transport/mpi/communicator.cpp
    transport/mpi/network.cpp
    transport/mpi/store.cpp
    transport/mpi/world.cpp)
  target_link_libraries(brigade_mpi
    PUBLIC brigade_engine MPI::MPI_CXX
    PRIVATE brigade_warnings ${CMAKE_DL_LIBS})
endif()

# The library for C++ users. It exports what engine/include declares, and nothing else.
# Its own files are those that the Python package has no use for.
add_library(brigade SHARED monitor/api.cpp transport/init.cpp)
target_compile_options(brigade PRIVATE $<$<CONFIG:Release>:-O1>)
add_library(brigade::brigade ALIAS brigade)
set_target_properties(brigade PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 UNITY_BUILD ON)
target_include_directories(brigade PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_options(brigade PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(brigade PUBLIC cxx_std_20)
target_link_libraries(brigade PRIVATE brigade_warnings)
set(whole brigade_engine)
if(BRIGADE_HAS_MPI)
  list(PREPEND whole brigade_mpi)
  target_link_libraries(brigade PUBLIC MPI::MPI_CXX)
  target_compile_definitions(brigade PUBLIC BRIGADE_HAS_MPI)
endif()
foreach(library IN LISTS whole)
  target_sources(brigade PRIVATE $<TARGET_OBJECTS:${library}>)
  target_link_libraries(brigade PRIVATE ${library})
endforeach()

if(BRIGADE_TORCH)
  add_subdirectory(torch)
endif()
