# Sets torch_root and torch_version, from the Python that the package is built for. torch's own CMake
# package is of no use: it insists on a CUDA toolkit whenever torch was built with one.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

foreach(flags "" -E)  # the second sees past pip's build isolation
  if(NOT torch_root)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${flags} -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endforeach()
if(NOT torch_root)
  message(FATAL_ERROR "brigade: ${Python_EXECUTABLE} has no torch. Install torch first.")
endif()

file(STRINGS ${torch_root}/version.py line REGEX "^__version__")
string(REGEX MATCH "[0-9][^+'\"]*" torch_version "${line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" series ${torch_version})
if(series VERSION_LESS 2.11)
  message(FATAL_ERROR "brigade: torch is ${torch_version}, and 2.11 is the oldest that works. "
                      "Upgrade torch first.")
endif()
