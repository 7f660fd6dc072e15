add_library(brigade_kernels STATIC cpu/kernels.cpp cpu/scalars.cpp cpu/vectors.cpp)
target_include_directories(brigade_kernels PUBLIC
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/include)
target_link_libraries(brigade_kernels PRIVATE brigade_warnings hwy::hwy)
# Fusing a multiplication with an addition would make results depend on the instruction set.
target_compile_options(brigade_kernels PRIVATE -ffp-contract=off)
