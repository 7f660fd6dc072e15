# Simulated GPUs: see simulation.h. What scripts/simulate-gpus needs is built into simulation/.
set(folder ${PROJECT_BINARY_DIR}/simulation)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${folder})
set(CMAKE_CXX_VISIBILITY_PRESET default)

add_library(brigade_simulation SHARED board.cpp cuda_devices.cpp cuda_launches.cpp cuda_memory.cpp
  cuda_streams.cpp kernels.cpp machine.cpp memory.cpp nccl.cpp nccl_operation.cpp nccl_reduce.cpp
  report.cpp settings.cpp simulation.cpp twins.cpp)
target_include_directories(brigade_simulation
  PUBLIC .. PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/include)
target_include_directories(brigade_simulation SYSTEM PUBLIC
  ${BRIGADE_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(brigade_simulation PRIVATE brigade_warnings Threads::Threads ${CMAKE_DL_LIBS})
# It defines every function of CUDA's runtime and of launch.cu that brigade calls. So a program that
# links it first takes nothing from those.
target_link_options(brigade_simulation PRIVATE LINKER:-Bsymbolic-functions
  INTERFACE LINKER:--no-as-needed $<TARGET_FILE:brigade_simulation>)
target_compile_options(brigade_simulation PRIVATE -O1 -ffp-contract=off)
set_target_properties(brigade_simulation PROPERTIES
  OUTPUT_NAME simulation UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# These loops stand in for a GPU. They run under one lock, where there is no race to find.
set_source_files_properties(kernels.cpp nccl_reduce.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread)

if(BRIGADE_SANITIZE)
  return()
endif()

add_custom_target(simulation)
foreach(name libcuda.so.1 libnvidia-ml.so.1)  # by which torch looks for the driver and NVML
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK libsimulation.so ${folder}/${name} SYMBOLIC)
endforeach()

# brigade_twin(TARGET [SOURCES...]) links TARGET a second time: see twins.cpp.
function(brigade_twin target)
  if(NOT TARGET ${target})
    return()
  endif()
  if(NOT ARGN)
    set(ARGN $<TARGET_OBJECTS:${target}>)
  endif()
  get_target_property(type ${target} TYPE)
  if(type STREQUAL EXECUTABLE)
    add_executable(${target}-twin ${ARGN})
  else()
    add_library(${target}-twin MODULE ${ARGN})
  endif()
  get_target_property(libraries ${target} LINK_LIBRARIES)
  list(FILTER libraries EXCLUDE REGEX "^::@|^Python::|^CLI11::")  # unknown here, and only headers
  target_link_libraries(${target}-twin PRIVATE brigade_simulation ${libraries})
  set_target_properties(${target}-twin PROPERTIES OUTPUT_NAME ${target} PREFIX "" LINKER_LANGUAGE CXX
    RUNTIME_OUTPUT_DIRECTORY ${folder}/twins LIBRARY_OUTPUT_DIRECTORY ${folder}/twins)
  add_dependencies(simulation ${target}-twin)
endfunction()

foreach(target _C brigade-bench brigade-gpu-bench)
  brigade_twin(${target})
endforeach()
brigade_twin(gpu-tests $<TARGET_OBJECTS:gpu-tests>)

# The loader finds this one first, since scripts/simulate-gpus puts its folder on its path.
brigade_twin(brigade $<TARGET_OBJECTS:brigade> $<TARGET_OBJECTS:brigade_engine>
  $<$<BOOL:${BRIGADE_HAS_MPI}>:$<TARGET_OBJECTS:brigade_mpi>>)
get_target_property(version brigade SOVERSION)
set_target_properties(brigade-twin PROPERTIES
  OUTPUT_NAME libbrigade SUFFIX .so.${version} LIBRARY_OUTPUT_DIRECTORY ${folder})
target_link_options(brigade-twin PRIVATE $<TARGET_PROPERTY:brigade,LINK_OPTIONS>)

set(example ${PROJECT_SOURCE_DIR}/docs/examples/train_cuda.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${example})
file(READ ${example} source)
string(REGEX REPLACE "([a-z_]+)<<<([^>]*)>>>" "simulate(\\1, \\2)" source "${source}")
file(CONFIGURE OUTPUT train_cuda.cpp CONTENT "#include \"simulation/device_code.h\"\n@source@" @ONLY)
brigade_twin(example-train-cuda ${CMAKE_CURRENT_BINARY_DIR}/train_cuda.cpp)

if(NOT BRIGADE_TORCH OR NOT EXISTS ${torch_root}/lib/libtorch_cuda.so)
  return()
endif()

execute_process(OUTPUT_VARIABLE linked COMMAND_ERROR_IS_FATAL ANY COMMAND ${CMAKE_NM} --dynamic
  --undefined-only ${torch_root}/lib/libtorch_cuda.so ${torch_root}/lib/libtorch_cuda_linalg.so)
string(REGEX MATCHALL "cu(blas|sparse|solver|fft)[A-Z][A-Za-z0-9_]*@" linked "${linked}")
list(TRANSFORM linked REPLACE @ "")
list(REMOVE_DUPLICATES linked)
list(REMOVE_ITEM linked cublasCreate_v2 cublasGetMathMode cublasGetPointerMode_v2 cublasLtGetVersion
  cublasLtMatmulAlgoGetHeuristic)
list(TRANSFORM linked REPLACE "^(cublas.*(Create|Destroy|Set).*)" "SETS_UP(\\1)")
list(TRANSFORM linked REPLACE "^(cublas.*)" "COMPUTES(\\1)")
list(TRANSFORM linked REPLACE "^(cu.*)" "ABSENT(\\1)")
list(JOIN linked "\n" linked)
file(CONFIGURE OUTPUT libraries.inc CONTENT "${linked}\n")
target_sources(brigade_simulation PRIVATE torch/libraries.cpp)
target_include_directories(brigade_simulation PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_library(simulated_operators MODULE torch/on_cpu.cpp torch/operators.cpp)
target_include_directories(simulated_operators SYSTEM PRIVATE ${torch_root}/include)
target_compile_options(simulated_operators PRIVATE -O1)
target_link_libraries(simulated_operators PRIVATE
  brigade_simulation brigade_warnings -L${torch_root}/lib -lc10 -lc10_cuda -ltorch_cpu)
set_target_properties(simulated_operators PROPERTIES UNITY_BUILD ON)
add_dependencies(simulation simulated_operators)
