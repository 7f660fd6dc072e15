# brigade_require(PACKAGE TARGET) provides the target, from the first of these:
#
#   1. the folder FETCHCONTENT_SOURCE_DIR_<PACKAGE>, as it is
#   2. an installed package
#   3. the release that sources.txt pins by its SHA-256: PACKAGE.tar.gz in the folder
#      BRIGADE_ARCHIVES if that is set, and otherwise a download
#
# A hash can be checked against a clone, since this gives GitHub's archive byte for byte:
#
#   git archive --prefix=spdlog-1.15.3/ v1.15.3 | gzip -n | sha256sum

include(FetchContent)

set(BRIGADE_ARCHIVES "" CACHE PATH "A folder with the archives of cmake/sources.txt")

# A macro, so that the package's variables and targets reach the caller.
macro(brigade_require package target)
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_${package} brigade_given)
  if(NOT TARGET ${target} AND NOT ${brigade_given})
    find_package(${package} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target} AND NOT ${package}_FOUND)
    brigade_add_source(${package} "${${brigade_given}}")
  endif()
endmacro()

function(brigade_add_source package folder)
  if(folder)
    message(STATUS "brigade: building ${package} from ${folder}")
    FetchContent_Declare(${package} SYSTEM SOURCE_DIR ${folder})
  else()
    brigade_find_archive(${package} archive hash)
    message(STATUS "brigade: ${package} is not installed; building it from ${archive}")
    FetchContent_Declare(${package} SYSTEM
      URL ${archive} URL_HASH SHA256=${hash} DOWNLOAD_EXTRACT_TIMESTAMP OFF)
  endif()
  FetchContent_MakeAvailable(${package})

  # Only what brigade links gets built.
  FetchContent_GetProperties(${package} SOURCE_DIR folder)
  set_property(DIRECTORY ${folder} PROPERTY EXCLUDE_FROM_ALL ON)
endfunction()

# FetchContent could download too, but its errors bury the cause and give no cure.
function(brigade_find_archive package archive_variable hash_variable)
  file(STRINGS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/sources.txt line REGEX "^${package} ")
  if(NOT line MATCHES " ([0-9a-f]+) ([^ ]+)$")
    message(FATAL_ERROR "brigade: cmake/sources.txt does not pin ${package}.")
  endif()
  set(pinned ${CMAKE_MATCH_1})
  set(url ${CMAKE_MATCH_2})

  if(BRIGADE_ARCHIVES)
    set(archive ${BRIGADE_ARCHIVES}/${package}.tar.gz)
    if(NOT EXISTS ${archive})
      message(FATAL_ERROR "brigade: ${package} is not installed, and there is no ${archive}. "
                          "Download ${url} under that name.")
    endif()
  else()
    set(archive ${PROJECT_BINARY_DIR}/downloads/${package}.tar.gz)
  endif()
  set(found "")
  if(EXISTS ${archive})
    file(SHA256 ${archive} found)
  endif()

  if(NOT BRIGADE_ARCHIVES AND NOT found STREQUAL pinned)
    message(STATUS "brigade: downloading ${url}")
    file(DOWNLOAD ${url} ${archive} TIMEOUT 300 INACTIVITY_TIMEOUT 30 STATUS status)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      message(FATAL_ERROR "brigade: ${package} is not installed, and downloading ${url} failed: "
                          "${status}. See \"Building without a network\" in docs/installing.md.")
    endif()
    file(SHA256 ${archive} found)
  endif()
  if(NOT found STREQUAL pinned)
    message(FATAL_ERROR "brigade: ${archive} is not the pinned release, ${url}. Its SHA-256 is "
                        "${found}, and cmake/sources.txt has ${pinned}.")
  endif()
  set(${archive_variable} ${archive} PARENT_SCOPE)
  set(${hash_variable} ${pinned} PARENT_SCOPE)
endfunction()
