brigade_require(Catch2 Catch2::Catch2)
# The headers must be those of the package that was found, though both versions may be installed.
if(Catch2_VERSION MATCHES "^2")
  add_compile_definitions(BRIGADE_CATCH_2)
endif()

# Optimising test code costs more time than it saves.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

# brigade_test(NAME SOURCES... [LABELS ...] [LIBRARIES ...]) makes the program NAME-tests.
function(brigade_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LABELS;LIBRARIES")
  add_executable(${name}-tests ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${name}-tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}-tests PRIVATE
    brigade_warnings Catch2::Catch2WithMain ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND ${name}-tests)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 LABELS "${arg_LABELS}")
endfunction()
brigade_test(kernels kernels/cpu_test.cpp LIBRARIES brigade_kernels hwy::hwy)

# The cases that run on every device. A program adds them to its own definition of platforms().
add_library(brigade_device_cases OBJECT support/rig.cpp bucket/reducer_test.cpp
  monitor/statistics_test.cpp optimizer/optimizer_test.cpp transport/codec_test.cpp
  transport/communicator_test.cpp transport/group_test.cpp)
# Catch2 is slow to read.
set_target_properties(brigade_device_cases PROPERTIES UNITY_BUILD ON)
target_include_directories(brigade_device_cases PRIVATE .)
target_link_libraries(brigade_device_cases PUBLIC brigade_engine PRIVATE brigade_warnings Catch2::Catch2)

brigade_test(engine
  bucket/plan_test.cpp
  bucket/round_test.cpp
  bucket/tuning_test.cpp
  core/environment_test.cpp
  core/launcher_test.cpp
  core/store_test.cpp
  monitor/stragglers_test.cpp
  support/host_platforms.cpp
  backend/queue_test.cpp  # the next two need no torch
  ${PROJECT_SOURCE_DIR}/engine/torch/backend/ballot.cpp
  ${PROJECT_SOURCE_DIR}/engine/torch/backend/queue.cpp
  trace/trace_test.cpp
  transport/collectives_test.cpp
  transport/hierarchical_test.cpp
  transport/host_test.cpp
  LIBRARIES brigade_device_cases)

if(BRIGADE_HAS_CUDA)
  add_subdirectory(cuda)
  add_subdirectory(simulation)
endif()

# The ranks that tests/programs/test_cpp_library.py and tests/trace/test_hangs_native.py start.
if(NOT BRIGADE_SANITIZE)
  add_executable(library-rank programs/library_rank.cpp)
  target_link_libraries(library-rank PRIVATE brigade::brigade brigade_warnings)

  add_executable(troubled-rank trace/troubled_rank.cpp)
  target_include_directories(troubled-rank PRIVATE .)
  target_link_libraries(troubled-rank PRIVATE brigade_engine brigade_warnings)
  target_compile_definitions(troubled-rank PRIVATE $<$<BOOL:${BRIGADE_HAS_MPI}>:BRIGADE_HAS_MPI>)
  foreach(library brigade_simulation brigade_mpi)
    if(TARGET ${library})
      target_link_libraries(troubled-rank PRIVATE ${library})
    endif()
  endforeach()
endif()
