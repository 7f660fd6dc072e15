# Sets BRIGADE_HAS_CUDA if there is a CUDA Toolkit and an NCCL to compile against.

set(missing "")
if(NOT BRIGADE_CUDA)
  set(missing "BRIGADE_CUDA is OFF")
else()
  if(DEFINED ENV{CUDA_HOME} AND NOT CUDAToolkit_ROOT AND NOT DEFINED ENV{CUDAToolkit_ROOT})
    set(CUDAToolkit_ROOT $ENV{CUDA_HOME})
  endif()
  find_package(CUDAToolkit 12.1 QUIET)  # the first with 32 KB of kernel arguments
  # NCCL_ROOT may name a folder with include/ and lib/, such as site-packages/nvidia/nccl.
  if(torch_root)  # torch brings one
    cmake_path(REPLACE_FILENAME torch_root nvidia/nccl OUTPUT_VARIABLE torch_nccl)
  endif()
  set(hints ${NCCL_ROOT} $ENV{NCCL_ROOT} ${torch_nccl} ${CUDAToolkit_BIN_DIR}/..)
  find_path(BRIGADE_NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include)
  find_library(BRIGADE_NCCL_LIBRARY libnccl.so.2 HINTS ${hints} PATH_SUFFIXES lib lib64)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    set(missing "no CUDA Toolkit 12.1 or later was found; set CUDA_HOME, or put its nvcc on PATH")
  elseif(NOT BRIGADE_NCCL_INCLUDE_DIR OR NOT BRIGADE_NCCL_LIBRARY)
    set(missing "NCCL was not found; install libnccl-dev, or set NCCL_ROOT")
  else()
    file(STRINGS ${BRIGADE_NCCL_INCLUDE_DIR}/nccl.h recent REGEX "ncclAlltoAll")
    if(NOT recent)
      set(missing "${BRIGADE_NCCL_INCLUDE_DIR}/nccl.h is older than NCCL 2.28; set NCCL_ROOT")
      unset(BRIGADE_NCCL_INCLUDE_DIR CACHE)
      unset(BRIGADE_NCCL_LIBRARY CACHE)
    endif()
  endif()
endif()

find_program(BRIGADE_NVIDIA_SMI nvidia-smi)
if(missing AND BRIGADE_CUDA AND NOT BRIGADE_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "brigade: BRIGADE_CUDA is ON, but ${missing}")
elseif(missing AND SKBUILD AND BRIGADE_CUDA AND (EXISTS /proc/driver/nvidia OR BRIGADE_NVIDIA_SMI))
  # pip hides all but a failure, and a GPU job would be the first to find out.
  message(FATAL_ERROR "brigade: this machine has an NVIDIA driver, but ${missing}. To build for "
                      "CPUs alone, give pip: -C cmake.define.BRIGADE_CUDA=OFF")
elseif(missing)
  message(STATUS "brigade: building without CUDA: ${missing}")
  return()
endif()
set(BRIGADE_HAS_CUDA ON)

# The last place where NCCL is looked for at run time. An isolated build's own torch will be gone.
set(BRIGADE_NCCL_AT_RUN_TIME ${BRIGADE_NCCL_LIBRARY})
if(SKBUILD AND BRIGADE_NCCL_LIBRARY MATCHES "/pip-build-env-")
  set(BRIGADE_NCCL_AT_RUN_TIME ${Python_SITEARCH}/nvidia/nccl/lib/libnccl.so.2)
endif()

# Unless CMAKE_CUDA_ARCHITECTURES says otherwise, the kernels are built for every card from sm_75
# on. They use nothing newer, so one PTX serves as the source of all machine code, which is quicker
# to build, and is kept for cards to come.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(every_card sm_75,sm_80,sm_90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    string(APPEND every_card ,sm_100,sm_120)
  endif()
  if(BRIGADE_LOCAL_GPUS)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE local ERROR_QUIET)
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
    if(local MATCHES "^([0-9]+)\\.([0-9])")
      set(card ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
      if(card GREATER_EQUAL 75 AND known MATCHES "sm_${card}\n")
        set(every_card sm_${card})
      endif()
    endif()
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
enable_language(CUDA)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Every preset then has the same command for the kernels, and ccache compiles them once.
set(CMAKE_CUDA_FLAGS_DEBUG ${CMAKE_CUDA_FLAGS_RELEASE})
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # targets name CUDA::cudart_static themselves

set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()

# A register spill is a warning, and so fails a strict build.
set(flags --expt-relaxed-constexpr -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(every_card)
  list(APPEND flags "--generate-code=arch=compute_75,code=[${every_card},compute_75]")
endif()
if(BRIGADE_WERROR)
  list(APPEND flags --Werror=all-warnings)
endif()
add_library(brigade_nvcc INTERFACE)
target_compile_options(brigade_nvcc INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
