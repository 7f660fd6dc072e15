add_executable(example-train train.cpp)
target_link_libraries(example-train PRIVATE brigade::brigade brigade_warnings)

if(BRIGADE_HAS_CUDA)
  add_executable(example-train-cuda train_cuda.cu)
  target_link_libraries(example-train-cuda PRIVATE
    brigade::brigade brigade_nvcc CUDA::cudart_static)
endif()
