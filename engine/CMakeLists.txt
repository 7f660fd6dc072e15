# All of the engine but MPI and torch, with its internal headers.
add_library(brigade_engine STATIC
  core/environment.cpp
  core/log.cpp
  core/rendezvous.cpp
  core/text.cpp
  core/wait.cpp
  transport/header.cpp
)
target_include_directories(brigade_engine PUBLIC .)
target_link_libraries(brigade_engine
  PUBLIC brigade_kernels Threads::Threads
  PRIVATE brigade_warnings spdlog::spdlog)

if(BRIGADE_TORCH)
  add_subdirectory(torch)
endif()
