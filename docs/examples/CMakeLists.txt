if(BRIGADE_HAS_MPI)
  add_executable(example-train train.cpp)
  target_link_libraries(example-train PRIVATE brigade::brigade brigade_warnings)
endif()
