set(BENCHMARK_ENABLE_TESTING OFF CACHE BOOL "")
set(BENCHMARK_ENABLE_INSTALL OFF CACHE BOOL "")
brigade_require(benchmark benchmark::benchmark google/benchmark v1.9.4)
add_executable(brigade-kernel-bench kernels.cpp)
target_link_libraries(brigade-kernel-bench PRIVATE
  brigade_warnings brigade_kernels benchmark::benchmark)
