set(BENCHMARK_ENABLE_TESTING OFF CACHE BOOL "")
set(BENCHMARK_ENABLE_INSTALL OFF CACHE BOOL "")
brigade_require(benchmark benchmark::benchmark google/benchmark v1.9.4)
add_executable(brigade-kernel-bench kernels.cpp trace.cpp)
target_link_libraries(brigade-kernel-bench PRIVATE
  brigade_warnings brigade_engine benchmark::benchmark)

if(BRIGADE_HAS_MPI)
  brigade_require(CLI11 CLI11::CLI11 CLIUtils/CLI11 v2.5.0)
  add_executable(brigade-bench contenders.cpp main.cpp sweep.cpp workload.cpp)
  target_compile_definitions(brigade-bench PRIVATE BRIGADE_HAS_MPI)
  target_link_libraries(brigade-bench PRIVATE brigade_mpi brigade_warnings CLI11::CLI11)
  set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise
endif()

if(BRIGADE_HAS_CUDA)
  add_executable(brigade-gpu-bench cuda/kernels.cpp)
  target_link_libraries(brigade-gpu-bench PRIVATE brigade_engine brigade_warnings)
  if(BRIGADE_HAS_MPI)
    target_sources(brigade-bench PRIVATE cuda/gpu.cpp)
  endif()
endif()
