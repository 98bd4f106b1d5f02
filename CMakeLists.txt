cmake_minimum_required(VERSION 3.20)
project(tierbench LANGUAGES CXX)

option(TIERBENCH_HARNESS "Build the test harness in place of the Python module" OFF)
option(TIERBENCH_SIMDE "Emulate the x86 instruction sets with SIMDe, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

add_library(core STATIC csrc/blocks.cpp csrc/borders.cpp
            csrc/buffer.cpp csrc/cpu_features.cpp csrc/direct.cpp csrc/driver.cpp
            csrc/isa.cpp csrc/lanewise.cpp csrc/matrix.cpp csrc/panels.cpp csrc/pass.cpp csrc/planes.cpp
            csrc/probes.cpp csrc/processor_probes.cpp csrc/self_check.cpp csrc/staging.cpp csrc/thread_pool.cpp
            csrc/winograd.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PUBLIC -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
target_link_libraries(core PUBLIC Threads::Threads)

# Each instruction set is a translation unit with flags of its own, chosen at run time by csrc/isa.cpp.
function(add_kernels source isa vector_bytes registers)
  target_sources(core PRIVATE ${source})
  string(TOUPPER ${isa} upper)
  set_property(SOURCE ${source} PROPERTY COMPILE_DEFINITIONS TIERBENCH_ISA="${isa}" TIERBENCH_${upper}
               TIERBENCH_VECTOR_BYTES=${vector_bytes} TIERBENCH_REGISTERS=${registers})
  if(NOT TIERBENCH_SIMDE)
    # GCC would otherwise copy a tile's last sum to another register and back in every step.
    set(no_copies $<$<CXX_COMPILER_ID:GNU>:-frename-registers>)
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${no_copies} ${ARGN})
  endif()
endfunction()

if(TIERBENCH_SIMDE OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c -falign-loops=64)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(csrc/avx512/kernels.cpp avx512 64 32 ${avx512})
  add_kernels(csrc/avx2/kernels.cpp avx2 32 16 ${avx2})
  add_kernels(csrc/avx2/vnni.cpp avx2 32 16 ${avx2} -mavxvnni)
  add_kernels(csrc/avx512/bf16.cpp avx512 64 32 ${avx512} -mavx512bf16)
  add_kernels(csrc/amx/kernels.cpp avx512 64 32 ${avx512} -mamx-tile -mamx-int8 -mamx-bf16)
  add_kernels(csrc/avx512/vnni.cpp avx512 64 32 ${avx512} -mavx512vnni)
  add_kernels(csrc/avx512/popcount.cpp avx512 64 32 ${avx512} -mavx512vpopcntdq)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(csrc/neon/kernels.cpp neon 16 32)
  add_kernels(csrc/neon/dot.cpp neon 16 32 -march=armv8.2-a+dotprod)
  add_kernels(csrc/neon/i8mm.cpp neon 16 32 -march=armv8.2-a+dotprod+i8mm)
  add_kernels(csrc/neon/bf16.cpp neon 16 32 -march=armv8.2-a+bf16)
  add_kernels(csrc/neon/fmlal.cpp neon 16 32 -march=armv8.2-a+fp16+fp16fml)
  add_kernels(csrc/neon/fp16.cpp neon 16 32 -march=armv8.2-a+fp16)
endif()
add_kernels(csrc/portable/kernels.cpp portable 16 16)
if(TIERBENCH_SIMDE)
  target_compile_definitions(core PRIVATE TIERBENCH_SIMDE)
  target_include_directories(core PRIVATE tests/support)
endif()

if(TIERBENCH_HARNESS)
  add_executable(harness tests/kernels/harness.cpp)
  target_link_libraries(harness PRIVATE core)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS csrc/binding.cpp)
  target_compile_definitions(_native PRIVATE
                             TIERBENCH_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  target_link_libraries(_native PRIVATE core)
  add_subdirectory(kernels/tierbench_kernels/backends/cython cython)
endif()
