# What `cmake --install` puts in place: the C++ library, its CMake package, its pkg-config
# file and brigade-bench.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/brigade)
install(TARGETS brigade EXPORT brigade INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY engine/include/brigade TYPE INCLUDE)
install(EXPORT brigade NAMESPACE brigade:: FILE brigade-targets.cmake DESTINATION ${package_folder})

configure_file(cmake/brigade-config.cmake.in brigade-config.cmake @ONLY)
write_basic_package_version_file(brigade-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/brigade-config.cmake
              ${PROJECT_BINARY_DIR}/brigade-config-version.cmake
        DESTINATION ${package_folder})

# It finds the prefix from its own place, so the prefix can be moved. It names nothing of MPI's, as
# only a program that calls MPI itself needs that, and has mpicxx for it.
file(RELATIVE_PATH pc_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" pc_prefix ${pc_prefix})
cmake_path(APPEND pc_libdir [[${prefix}]] ${CMAKE_INSTALL_LIBDIR})  # which may be absolute
cmake_path(APPEND pc_includedir [[${prefix}]] ${CMAKE_INSTALL_INCLUDEDIR})
configure_file(cmake/brigade.pc.in brigade.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/brigade.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TARGET brigade-bench)
  install(TARGETS brigade-bench)
endif()
