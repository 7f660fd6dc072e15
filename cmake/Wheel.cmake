# Lets a wheel run on a machine that lacks the libraries that it was built with.
#
# Those that are built from source are linked statically. Installed ones are mostly shared, so the
# package gets a copy of each, and links that. A copy has a name of its own, because the loader keeps
# one library for each name, and another package in the process may need another version.
#
# auditwheel would also tag the wheel by its C++ library. After a build with a cluster's newer
# compiler, pip would then refuse the wheel on the very machine that built it.

function(brigade_copy_into_wheel)
  cmake_path(GET Python_EXECUTABLE PARENT_PATH scripts)
  set(renames "")
  foreach(target IN LISTS ARGN)
    if(NOT TARGET ${target})
      continue()
    endif()
    get_target_property(type ${target} TYPE)
    if(NOT type STREQUAL "SHARED_LIBRARY")
      continue()
    endif()
    find_program(BRIGADE_PATCHELF patchelf HINTS ${scripts})
    if(NOT BRIGADE_PATCHELF)
      message(FATAL_ERROR "brigade: a wheel needs patchelf to take in ${target}: pip install patchelf")
    endif()

    get_target_property(original ${target} LOCATION)
    string(REGEX REPLACE "::.*" "" package ${target})
    set(name libbrigade-${package}.so)
    set(copy ${PROJECT_BINARY_DIR}/${name})
    execute_process(COMMAND_ERROR_IS_FATAL ANY
      COMMAND ${BRIGADE_PATCHELF} --set-soname ${name} --output ${copy} ${original})
    execute_process(COMMAND_ERROR_IS_FATAL ANY
      COMMAND ${BRIGADE_PATCHELF} --set-rpath $ORIGIN ${copy})
    if(renames)
      execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${BRIGADE_PATCHELF} ${renames} ${copy})
    endif()
    install(PROGRAMS ${copy} DESTINATION brigade COMPONENT python)

    get_target_property(configurations ${target} IMPORTED_CONFIGURATIONS)
    foreach(configuration IN LISTS configurations)
      get_target_property(old_name ${target} IMPORTED_SONAME_${configuration})
      list(APPEND renames --replace-needed ${old_name} ${name})
      set_target_properties(${target} PROPERTIES
        IMPORTED_LOCATION_${configuration} ${copy} IMPORTED_SONAME_${configuration} ${name})
    endforeach()
  endforeach()
endfunction()

brigade_copy_into_wheel(hwy::hwy fmt::fmt spdlog::spdlog)  # each before those that need it

# MPI is the machine's own, and may lie outside the loader's path. No other folder is named.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH OFF)
set(CMAKE_INSTALL_RPATH $ORIGIN)
foreach(library IN LISTS MPI_CXX_LIBRARIES)
  cmake_path(GET library PARENT_PATH folder)
  if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    list(APPEND CMAKE_INSTALL_RPATH ${folder})
  endif()
endforeach()
