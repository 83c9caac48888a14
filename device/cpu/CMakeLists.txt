cmake_minimum_required(VERSION 3.18)
project(ringmill_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# No -march: each file under sets/ switches its own instructions on, so one build runs on every machine of its family.
file(GLOB KERNEL_SETS CONFIGURE_DEPENDS native/sets/*.cpp)
add_library(runtime STATIC native/pool.cpp native/sets.cpp ${KERNEL_SETS})
target_include_directories(runtime PUBLIC native)
target_link_libraries(runtime PUBLIC Threads::Threads)
# With contraction on, the compiler could fuse a multiply and an add in one tile shape and not in another.
target_compile_options(runtime PUBLIC -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wno-psabi)

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels native/bindings.cpp)
  target_link_libraries(_kernels PRIVATE runtime)
  install(TARGETS _kernels DESTINATION ringmill/device/cpu)
endif()
