# brigade_require(PACKAGE TARGET) provides the target, from the first of these:
#
#   1. the folder FETCHCONTENT_SOURCE_DIR_<PACKAGE>, as it is
#   2. an installed package
#   3. the release that sources.txt pins by its SHA-256: PACKAGE.tar.gz in the folder
#      BRIGADE_ARCHIVES if that is set, and otherwise a download

include(FetchContent)

set(BRIGADE_ARCHIVES "" CACHE PATH "A folder with the archives of cmake/sources.txt")

# A macro, so that the package's variables and targets reach the caller.
macro(brigade_require package target)
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_${package} brigade_given)
  if(NOT TARGET ${target} AND NOT ${brigade_given})
    find_package(${package} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target} AND NOT ${package}_FOUND)
    brigade_fetch(${package} "${${brigade_given}}")
  endif()
endmacro()

function(brigade_fetch package given)
  file(STRINGS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/sources.txt line REGEX "^${package} ")
  if(NOT line MATCHES " ([0-9a-f]+) (https://.+)$")
    message(FATAL_ERROR "brigade: cmake/sources.txt does not pin ${package}.")
  endif()
  set(hash ${CMAKE_MATCH_1})
  set(url ${CMAKE_MATCH_2})

  if(given)
    message(STATUS "brigade: building ${package} from ${given}")
  elseif(BRIGADE_ARCHIVES)
    set(archive ${BRIGADE_ARCHIVES}/${package}.tar.gz)
    if(NOT EXISTS ${archive})
      message(FATAL_ERROR "brigade: ${package} is not installed, and there is no ${archive}. "
                          "Download ${url} under that name.")
    endif()
    set(url ${archive})
    message(STATUS "brigade: ${package} is not installed; building it from ${url}")
  else()
    message(STATUS "brigade: ${package} is not installed; downloading ${url}. "
                   "Without a network, set BRIGADE_ARCHIVES as docs/installing.md shows.")
  endif()
  FetchContent_Declare(${package} SYSTEM
    URL ${url} URL_HASH SHA256=${hash} DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(${package})

  # Only what brigade links gets built.
  FetchContent_GetProperties(${package} SOURCE_DIR folder)
  set_property(DIRECTORY ${folder} PROPERTY EXCLUDE_FROM_ALL ON)
endfunction()
