# What `cmake --install` puts in place: the C++ library, its CMake package and brigade-bench.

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

if(TARGET brigade-bench)
  install(TARGETS brigade-bench)
endif()
