# The shipped profiles are compiled in, so that the program needs no file on any host.
set(shipped "")
foreach(model resnet50 bert-base gpt2)
  file(READ profiles/${model}.csv text)
  string(APPEND shipped "{\"${model}\", R\"csv(${text})csv\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS profiles/${model}.csv)
endforeach()
file(CONFIGURE OUTPUT shipped_profiles.inc CONTENT "${shipped}" @ONLY)

if(BRIGADE_HAS_MPI)
  brigade_require(CLI11 CLI11::CLI11)
  add_library(brigade_sweep STATIC contenders.cpp sweep.cpp workload.cpp)
  target_compile_definitions(brigade_sweep PUBLIC BRIGADE_HAS_MPI)
  target_link_libraries(brigade_sweep PUBLIC brigade_mpi PRIVATE brigade_warnings)
  if(BRIGADE_HAS_CUDA)
    target_sources(brigade_sweep PRIVATE cuda/gpu.cpp)
  endif()

  add_executable(brigade-bench main.cpp)
  target_link_libraries(brigade-bench PRIVATE brigade_sweep brigade_warnings CLI11::CLI11)
  set(untimed model/command.cpp model/profile.cpp model/report.cpp model/sheet.cpp)
  target_sources(brigade-bench PRIVATE ${untimed} model/replay.cpp)
  target_include_directories(brigade-bench PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(brigade-bench PRIVATE nlohmann_json::nlohmann_json)
  # An MPI from conda shares its folders with a libiconv, whose header then hides the C library's.
  find_library(iconv_beside_mpi iconv PATHS ${MPI_CXX_INCLUDE_DIRS} PATH_SUFFIXES ../lib
               NO_DEFAULT_PATH)
  if(iconv_beside_mpi)
    target_link_libraries(brigade-bench PRIVATE ${iconv_beside_mpi})
  endif()
  set_source_files_properties(${untimed} PROPERTIES COMPILE_OPTIONS -O0)
  set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise
endif()

# A wheel has brigade-bench alone.
if(SKBUILD)
  if(BRIGADE_HAS_MPI)
    install(TARGETS brigade-bench DESTINATION brigade COMPONENT python)
  endif()
  install(PROGRAMS entry_point.py RENAME brigade-bench DESTINATION ${SKBUILD_SCRIPTS_DIR}
          COMPONENT python)
  return()
endif()

set(BENCHMARK_ENABLE_TESTING OFF CACHE BOOL "")
set(BENCHMARK_ENABLE_INSTALL OFF CACHE BOOL "")
brigade_require(benchmark benchmark::benchmark)
add_executable(brigade-kernel-bench kernels.cpp trace.cpp)
target_link_libraries(brigade-kernel-bench PRIVATE
  brigade_warnings brigade_engine benchmark::benchmark)

if(BRIGADE_HAS_MPI)
  add_library(brigade-peers MODULE peers.cpp)
  target_link_libraries(brigade-peers PRIVATE brigade_sweep brigade_warnings)
endif()

if(BRIGADE_HAS_CUDA)
  add_executable(brigade-gpu-bench cuda/kernels.cpp)
  target_link_libraries(brigade-gpu-bench PRIVATE brigade_engine brigade_warnings)
endif()
