add_library(brigade_kernels STATIC
  cpu/kernels.cpp cpu/reduce.cpp cpu/scalars.cpp cpu/update.cpp cpu/vectors.cpp)
target_include_directories(brigade_kernels PUBLIC
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/include)
target_link_libraries(brigade_kernels PRIVATE brigade_warnings hwy::hwy)
# Fusing a multiplication with an addition would make results depend on the instruction set.
target_compile_options(brigade_kernels PRIVATE -ffp-contract=off)
# Highway includes a file once for each instruction set, so two cannot be compiled as one.
set_target_properties(brigade_kernels PROPERTIES UNITY_BUILD OFF)

# The runtime is linked statically and opens the driver only when it is first called, so that a
# CUDA build also runs where there is none.
if(BRIGADE_HAS_CUDA)
  add_library(brigade_cuda_kernels STATIC cuda/kernels.cpp cuda/launch.cu cuda/update.cu)
  set_source_files_properties(cuda/update.cu PROPERTIES COMPILE_OPTIONS --fmad=false)  # as above
  target_include_directories(brigade_cuda_kernels PUBLIC
    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/include)
  target_link_libraries(brigade_cuda_kernels
    PUBLIC CUDA::cudart_static
    PRIVATE brigade_warnings brigade_nvcc)
endif()
