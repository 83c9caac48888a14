# The runner. The Makefile builds it once for each emulated machine, with that machine's compiler, flags and kernel sets.
cmake_minimum_required(VERSION 3.18)
project(ringmill_runner LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CPU ${CMAKE_CURRENT_SOURCE_DIR}/../../../device/cpu)
add_executable(runner runner.cpp)

if(RUNTIME)  # a library that has been built already
  target_include_directories(runner PRIVATE ${CPU}/native)
  target_link_libraries(runner PRIVATE ${RUNTIME} pthread)
else()
  add_subdirectory(${CPU} cpu)
  target_include_directories(runtime PRIVATE .)  # for intrinsics.h
  target_link_libraries(runner PRIVATE runtime)
endif()
