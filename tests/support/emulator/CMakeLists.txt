cmake_minimum_required(VERSION 3.18)
project(ringmill_runner LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CPU ${CMAKE_CURRENT_SOURCE_DIR}/../../../device/cpu)
add_subdirectory(${CPU} cpu EXCLUDE_FROM_ALL)

# The library that ships, for whichever processor the compiler targets. Static, so that qemu needs no system root.
add_executable(runner runner.cpp)
file(GLOB INSTALLED CONFIGURE_DEPENDS ${CPU}/../../build/cp${PYTHON_VERSION}-*/libruntime.a)
if(INSTALLED AND NOT CMAKE_CXX_COMPILER MATCHES "aarch64")  # the editable install's, which saves a minute
  target_include_directories(runner PRIVATE ${CPU}/native)
  target_link_libraries(runner PRIVATE ${INSTALLED} pthread -static)
else()
  target_link_libraries(runner PRIVATE runtime -static)
endif()

# The AVX-512 sets over SIMDe. It splits a vector into two AVX2 halves, so a multiply-add still rounds once.
add_executable(simde_runner runner.cpp ${CPU}/native/pool.cpp ${CPU}/native/sets/avx512.cpp ${CPU}/native/sets/avx512f.cpp)
target_include_directories(simde_runner PRIVATE . ${CPU}/native)
target_compile_definitions(simde_runner PRIVATE RINGMILL_EMULATE_X86="intrinsics.h")
target_compile_options(simde_runner PRIVATE $<TARGET_PROPERTY:runtime,INTERFACE_COMPILE_OPTIONS> -O1 -mavx2 -mfma -mf16c)
target_link_libraries(simde_runner PRIVATE pthread)

# The pool and the kernels under ThreadSanitizer.
file(GLOB ALL_SETS ${CPU}/native/sets/*.cpp)
add_executable(tsan_runner runner.cpp ${CPU}/native/pool.cpp ${CPU}/native/sets.cpp ${ALL_SETS})
target_include_directories(tsan_runner PRIVATE ${CPU}/native)
target_compile_options(tsan_runner PRIVATE $<TARGET_PROPERTY:runtime,INTERFACE_COMPILE_OPTIONS> -O1 -g1 -fsanitize=thread)
target_link_libraries(tsan_runner PRIVATE -fsanitize=thread)
