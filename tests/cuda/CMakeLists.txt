add_library(brigade_cuda_cases OBJECT kernels_test.cpp ordering_test.cpp platform.cpp)
target_include_directories(brigade_cuda_cases PRIVATE ..)
target_link_libraries(brigade_cuda_cases PRIVATE brigade_engine brigade_warnings Catch2::Catch2)

brigade_test(cuda blocking_test.cpp communicator_test.cpp counts_test.cpp failure_test.cpp
  injection_test.cpp overlap_test.cpp simulation_test.cpp timings_test.cpp
  LABELS cuda LIBRARIES brigade_simulation brigade_cuda_cases brigade_device_cases)

set_target_properties(brigade_cuda_cases PROPERTIES UNITY_BUILD ON)  # Catch2 is slow to read

if(BRIGADE_SANITIZE)  # NVIDIA's libraries are not built for sanitizers
  return()
endif()

# The same cases with the real runtime, kernels and NCCL. Without a GPU they are skipped.
brigade_test(gpu real_test.cpp LABELS gpu LIBRARIES brigade_cuda_cases brigade_device_cases)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: needs a GPU")
add_test(NAME cuda-libraries COMMAND gpu-tests [libraries])
set_tests_properties(cuda-libraries PROPERTIES TIMEOUT 60 LABELS cuda)
