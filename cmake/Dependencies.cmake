# The libraries that the engine is built with.

include(${CMAKE_CURRENT_LIST_DIR}/Require.cmake)

find_package(Threads REQUIRED)

foreach(part TESTS EXAMPLES CONTRIB INSTALL)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()
brigade_require(hwy hwy::hwy)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

brigade_require(spdlog spdlog::spdlog)
brigade_require(nlohmann_json nlohmann_json::nlohmann_json)

if(BRIGADE_MPI)  # AUTO counts as true
  set(MPI_CXX_SKIP_MPICXX ON)
  if(BRIGADE_MPI STREQUAL "AUTO")
    find_package(MPI 3 COMPONENTS CXX QUIET)
  else()
    find_package(MPI 3 COMPONENTS CXX REQUIRED)
  endif()
endif()
if(BRIGADE_MPI AND MPI_CXX_FOUND)
  set(BRIGADE_HAS_MPI ON)
  # CMake leaves folders of the project out of the run path, and an environment may be one.
  foreach(library IN LISTS MPI_CXX_LIBRARIES)
    cmake_path(IS_PREFIX PROJECT_SOURCE_DIR ${library} inside)
    if(inside)
      cmake_path(GET library PARENT_PATH folder)
      list(APPEND CMAKE_INSTALL_RPATH ${folder})
    endif()
  endforeach()
else()
  message(STATUS "brigade: building without MPI")
endif()
