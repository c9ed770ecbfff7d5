cmake_minimum_required(VERSION 3.26)
project(hrx_runtime LANGUAGES CXX)

option(HRX_TESTS "Build the C++ tests" OFF)
option(HRX_WERROR "Treat warnings as errors" OFF)
set(HRX_GFX11_ARCHS native CACHE STRING "AMD architectures to build: native, all, or as gfx1100;gfx1151")
set(HRX_CUDA_ARCHS native CACHE STRING "NVIDIA architectures, where nvcc is found: native, all, or as 80,90")
set(HRX_IMAGES "" CACHE PATH "The kernels folder of another build of this source, whose GPU images to install")
set(HRX_CLANG "" CACHE FILEPATH "A clang with the AMDGPU target and ld.lld beside it; ziglang's by default")

if(MSVC)
  message(FATAL_ERROR "The simulator needs GCC or Clang. On Windows, install a wheel: see docs/install.md.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra $<$<BOOL:${HRX_WERROR}>:-Werror>)
include_directories(csrc hip)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(hrx_launcher OBJECT csrc/overlap.cpp csrc/library.cpp csrc/driver_cuda.cpp csrc/driver_hip.cpp
                                csrc/driver_sim.cpp)
target_link_libraries(hrx_launcher PUBLIC ${CMAKE_DL_LIBS})

file(GLOB layout_sources CONFIGURE_DEPENDS csrc/layouts/*.cpp)
pybind11_add_module(_native NO_EXTRAS csrc/module.cpp csrc/dispatcher.cpp csrc/dlpack.cpp csrc/launch.cpp
                    csrc/operand.cpp csrc/plan.cpp csrc/replay.cpp csrc/launch_sequence.cpp ${layout_sources})
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_native PRIVATE hrx_launcher)
install(TARGETS _native DESTINATION hrx_runtime)

set(simulator_sources csrc/sim/counters.cpp csrc/sim/fiber.cpp csrc/sim/wave.cpp csrc/sim/wmma.cpp)
add_library(hrx_simulator OBJECT ${simulator_sources})
target_compile_definitions(hrx_simulator PUBLIC HRX_SIMULATOR)
target_compile_options(hrx_simulator PUBLIC -ffp-contract=off -fno-strict-aliasing -fno-math-errno)
target_link_libraries(hrx_simulator PUBLIC Threads::Threads)
set_source_files_properties(csrc/sim/wmma.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

include(hip/kernels.cmake)

if(HRX_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
