add_library(brigade_kernels STATIC cpu/kernels.cpp)
target_include_directories(brigade_kernels PUBLIC
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/include)
target_link_libraries(brigade_kernels PRIVATE brigade_warnings hwy::hwy)
