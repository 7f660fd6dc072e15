# The extension modules of the Python package.

# brigade_module(NAME SOURCES...) makes brigade.NAME, with the pybind11 that torch was built with.
function(brigade_module name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${torch_root}/include)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O2>)  # -O3 only compiles slower
  target_link_libraries(${name} PRIVATE brigade_engine brigade_warnings)
  if(SKBUILD)
    install(TARGETS ${name} LIBRARY DESTINATION brigade COMPONENT python)
  else()  # beside the sources, where an editable install finds it
    set_target_properties(${name} PROPERTIES
      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/engine/python/brigade)
  endif()
endfunction()

brigade_module(_C)
# No run path is needed: the package imports torch first.
target_link_libraries(_C PRIVATE -L${torch_root}/lib -lc10 -ltorch_cpu -ltorch_python)

# The package reads this before it dares to load _C.
set(built ${CMAKE_CURRENT_BINARY_DIR}/_built.py)
file(GENERATE OUTPUT ${built} CONTENT "VERSION = \"${PROJECT_VERSION}\"
TORCH = \"${torch_version}\"
MPI = \"$<$<BOOL:${BRIGADE_HAS_MPI}>:${MPI_CXX_VERSION}>\"
CUDA = \"$<$<BOOL:${BRIGADE_HAS_CUDA}>:${CUDAToolkit_VERSION}>\"
")
set_target_properties(_C PROPERTIES LINK_DEPENDS ${built})
if(SKBUILD)
  install(FILES ${built} DESTINATION brigade COMPONENT python)
  install(FILES ../python/brigade/_run/startup/brigade-run.pth DESTINATION . COMPONENT python)
else()
  add_custom_command(TARGET _C POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy ${built} $<TARGET_FILE_DIR:_C>)
endif()

# Reading libtorch's headers is most of the time that a file takes to compile or to lint. So the
# files of one part are compiled as one, and their private names must not clash.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(brigade_part name)
  target_sources(_C PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${name})
endfunction()

brigade_part(backend
  backend/arguments.cpp
  backend/backend.cpp
  backend/ballot.cpp
  backend/bindings.cpp
  backend/calls_moving.cpp
  backend/calls_reducing.cpp
  backend/cascade.cpp
  backend/collectives.cpp
  backend/futures.cpp
  backend/gpu_work.cpp
  backend/links.cpp
  backend/messages.cpp
  backend/nccl.cpp
  backend/queue.cpp
  backend/staging.cpp
  backend/watched_network.cpp
  backend/work.cpp
  errors.cpp
  gloo.cpp
  gloo_connect.cpp
  gloo_network.cpp
  group.cpp
  launch.cpp
  module.cpp
  store.cpp
  trace.cpp
)
# Its loops are worth vectorising, and it needs few of torch's headers.
target_sources(_C PRIVATE backend/operators.cpp)
set_source_files_properties(backend/operators.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

brigade_part(ddp
  ddp/arming.cpp
  ddp/autograd.cpp
  ddp/bindings.cpp
  ddp/buffer_source.cpp
  ddp/buffers.cpp
  ddp/closing.cpp
  ddp/comm_hook.cpp
  ddp/drift.cpp
  ddp/gpu_calls.cpp
  ddp/gpu_overlap.cpp
  ddp/grad.cpp
  ddp/graph.cpp
  ddp/heap.cpp
  ddp/leased.cpp
  ddp/mailbox.cpp
  ddp/model.cpp
  ddp/parameter.cpp
  ddp/progress.cpp
  ddp/reducer.cpp
  ddp/round.cpp
  ddp/snapshot.cpp
  ddp/step_timer.cpp
  ddp/tensors.cpp
  ddp/walk.cpp
)

brigade_part(monitor monitor.cpp)
brigade_part(optim optim/bindings.cpp optim/flat.cpp optim/stepper.cpp)

if(BRIGADE_HAS_MPI)
  brigade_module(_mpi mpi_module.cpp)
  target_link_libraries(_mpi PRIVATE brigade_mpi ${CMAKE_DL_LIBS})
endif()
