# Builds the native kernels. Without a usable compiler it builds nothing and still
# succeeds: the package then runs on its pure-JAX path.
cmake_minimum_required(VERSION 3.21)
project(jaxopt_suite LANGUAGES NONE)

option(JAXOPT_SUITE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(JAXOPT_SUITE_EIGEN "OFF leaves sparse QPs unordered and slow, for a GPU's checks" ON)
set(JAXOPT_SUITE_CUDA AUTO CACHE STRING
    "AUTO builds the CUDA kernels if it can, ON fails if it cannot, OFF leaves them out")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler found: installing without the native kernels.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The native kernels need GCC or Clang: installing without them.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# Eigen orders the sparse factorization. Its wheel keeps the headers under cmeel.prefix.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import sys; print(';'.join(x + '/cmeel.prefix/include' for x in sys.path))"
  OUTPUT_VARIABLE wheel_includes OUTPUT_STRIP_TRAILING_WHITESPACE)
find_path(EIGEN_HEADERS Eigen/OrderingMethods HINTS ${wheel_includes} PATH_SUFFIXES eigen3 NO_CACHE)
if(NOT JAXOPT_SUITE_EIGEN)
  set(EIGEN_HEADERS)
  add_compile_definitions(WITHOUT_EIGEN)
elseif(NOT EIGEN_HEADERS)
  message(FATAL_ERROR "Eigen's headers were not found: pip install cmeel-eigen.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Masks are infinities, so never -ffast-math. No contraction either, so that every
# instruction set gives the same bits.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-fast-math)
if(JAXOPT_SUITE_SANITIZE)
  add_compile_options(-g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

set(csrc "${CMAKE_CURRENT_SOURCE_DIR}/jaxopt_suite/_kernels/csrc")
set(dp_handlers "${csrc}/cuda/handler.cc" "${csrc}/inventory_handler.cc"
                "${csrc}/minplus_handler.cc" "${csrc}/parabolas_handler.cc"
                "${csrc}/simplices_handler.cc" "${csrc}/split_handler.cc"
                "${csrc}/stages_handler.cc")
add_library(kernels MODULE "${csrc}/dispatch.cc" "${csrc}/qp_handler.cc"
            "${csrc}/qp_analysis.cc" "${csrc}/qp_ordering.cc" ${dp_handlers})
# XLA's header is most of a handler's compile time, so these read it once between them.
set_source_files_properties(${dp_handlers} PROPERTIES UNITY_GROUP dp)
set_target_properties(kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(kernels SYSTEM PRIVATE "${jaxlib_dir}/include" ${EIGEN_HEADERS})
set_target_properties(kernels PROPERTIES PREFIX "" OUTPUT_NAME libkernels SUFFIX ".so")

# The SIMD code is compiled once for each instruction set, and chosen at run time.
function(add_instruction_set name)
  add_library(${name} OBJECT "${csrc}/instantiate.cc")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE SIMD_NAMESPACE=${name})
  target_link_libraries(kernels PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(kernels PRIVATE HAVE_${upper})
endfunction()

add_instruction_set(portable)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles(
  "#ifndef __x86_64__\n#error\n#endif\nint main() {}" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  add_instruction_set(avx2 -mavx2 -mfma)
  # GCC 12 warns about its own AVX-512 header.
  add_instruction_set(avx512 -mavx512f -mavx512dq -mfma -Wno-uninitialized
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

install(TARGETS kernels LIBRARY DESTINATION jaxopt_suite/_kernels)

# The CUDA kernels are a library of their own, which one nvcc command builds beside the
# rest. CMake's CUDA language would end the whole install on a broken toolkit.
if(JAXOPT_SUITE_CUDA)
  find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin)
  set(on_failure)
  if(JAXOPT_SUITE_CUDA STREQUAL "AUTO")
    set(on_failure || "${CMAKE_COMMAND}" -E echo "Installing without the CUDA kernels.")
  elseif(NOT NVCC)
    message(FATAL_ERROR "JAXOPT_SUITE_CUDA is on, but nvcc is not on the PATH.")
  endif()
  if(NVCC)
    set(cuda_library "${CMAKE_CURRENT_BINARY_DIR}/libkernels_cuda.so")
    add_custom_target(
      cuda ALL
      COMMAND "${CMAKE_COMMAND}" -E rm -f "${cuda_library}"
      COMMAND "${NVCC}" --options-file nvcc_options launch.cu -o "${cuda_library}"
              ${on_failure}
      WORKING_DIRECTORY "${csrc}/cuda")
    install(PROGRAMS "${cuda_library}" DESTINATION jaxopt_suite/_kernels OPTIONAL)
  endif()
endif()
