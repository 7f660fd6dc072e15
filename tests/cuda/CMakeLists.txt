add_library(brigade_cuda_cases OBJECT kernels_test.cpp ordering_test.cpp platform.cpp)
target_include_directories(brigade_cuda_cases PRIVATE ..)
target_link_libraries(brigade_cuda_cases PRIVATE brigade_engine brigade_warnings Catch2::Catch2)

# The fake's objects define every function of the CUDA runtime and of launch.cu that the engine
# calls, so the linker takes nothing from those. A call that the fake lacks fails the link.
add_library(brigade_fake OBJECT fake_kernels.cpp fake_nccl.cpp fake_runtime.cpp)
target_include_directories(brigade_fake PRIVATE ..)
target_link_libraries(brigade_fake PRIVATE brigade_engine brigade_warnings)
target_link_options(brigade_fake INTERFACE -rdynamic)
# These loops stand in for a GPU. They run under one lock, where there is no race to find.
set_source_files_properties(fake_kernels.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=thread")

brigade_test(cuda blocking_test.cpp communicator_test.cpp counts_test.cpp failure_test.cpp
  injection_test.cpp overlap_test.cpp timings_test.cpp
  LABELS cuda LIBRARIES brigade_fake brigade_cuda_cases brigade_device_cases)

set_target_properties(brigade_cuda_cases PROPERTIES UNITY_BUILD ON)  # Catch2 is slow to read

if(BRIGADE_SANITIZE)  # NVIDIA's libraries are not built for sanitizers
  return()
endif()

# The benchmark verifies its own results, so one rank of it makes a test.
if(TARGET brigade-bench)
  add_executable(cuda-bench-tests $<TARGET_OBJECTS:brigade-bench>)
  target_link_libraries(cuda-bench-tests PRIVATE brigade_fake brigade_sweep)
  add_test(NAME cuda-bench COMMAND cuda-bench-tests --device cuda --bucket-mb 4KiB --rounds 1)
  set_tests_properties(cuda-bench PROPERTIES TIMEOUT 120 LABELS cuda)
endif()

# The same cases with the real runtime, kernels and NCCL. Without a GPU they are skipped.
brigade_test(gpu real_test.cpp LABELS gpu LIBRARIES brigade_cuda_cases brigade_device_cases)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: needs a GPU")
add_test(NAME cuda-libraries COMMAND gpu-tests [libraries])
set_tests_properties(cuda-libraries PROPERTIES TIMEOUT 60 LABELS cuda)
