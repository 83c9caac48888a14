cmake_minimum_required(VERSION 3.18)
project(ringmill_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Each kernel set takes up to a minute to compile, so a build for one machine can leave some out.
set(RINGMILL_KERNEL_SETS all CACHE STRING
    "all: every set of this processor family; runnable: those that this machine runs; best: its fastest; or a list")
if(RINGMILL_KERNEL_SETS MATCHES "^(runnable|best)$")
  try_run(status compiled ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/native/print_sets.cpp
          COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE sets)
  if(NOT compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "Could not ask the processor which kernel sets it runs:\n${log}")
  endif()
  if(RINGMILL_KERNEL_SETS STREQUAL best)
    list(GET sets 0 sets)
  endif()
elseif(NOT RINGMILL_KERNEL_SETS STREQUAL all)
  string(REPLACE "," ";" sets "${RINGMILL_KERNEL_SETS}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(sets avx512 avx512vnni avx512f avxvnni avx2 portable)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(sets neoni8mm neondot neon portable)
else()
  set(sets portable)
endif()
list(JOIN sets ", " names)
message(STATUS "Kernel sets: ${names}")

# A unit is a .cpp file in one of these folders. The floats come first, since native/call.h numbers their types.
file(GLOB units RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/native CONFIGURE_DEPENDS native/formats/*.cpp native/kernels/*.cpp)
list(PREPEND units formats/floats.cpp)
list(REMOVE_DUPLICATES units)

# No -march: each unit switches its set's instructions on, so one build runs on every machine of its family.
add_library(runtime STATIC native/call.cpp native/pool.cpp native/sets.cpp)
foreach(set IN LISTS sets)
  if(NOT EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/native/sets/${set}.h)
    message(FATAL_ERROR "RINGMILL_KERNEL_SETS has '${set}'; give all, runnable, best, or names from native/sets/")
  endif()
  foreach(unit IN LISTS units)
    get_filename_component(folder ${unit} DIRECTORY)
    get_filename_component(name ${unit} NAME_WE)
    configure_file(native/unit.cpp.in ${set}/${unit} @ONLY)
    target_sources(runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${set}/${unit})
    list(APPEND built ${set}_${folder}_${name})
  endforeach()
endforeach()
list(JOIN built "," built)
set_source_files_properties(native/sets.cpp PROPERTIES COMPILE_DEFINITIONS "RINGMILL_UNITS=${built}")
target_precompile_headers(runtime PRIVATE native/prelude.h)  # it takes longer to parse than most units to compile
target_include_directories(runtime PUBLIC native)
target_link_libraries(runtime PUBLIC Threads::Threads)
# With contraction on, the compiler could fuse a multiply and an add in one tile shape and not in another.
target_compile_options(runtime PUBLIC -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wno-psabi)
# With these two analyses, GCC 12 loses what a function has written: the portable set's Q6_K scales are never unpacked.
target_compile_options(runtime PUBLIC $<$<CXX_COMPILER_ID:GNU>:-fno-ipa-modref -fno-ipa-pure-const>)

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  set(CMAKE_UNITY_BUILD ON)  # for nanobind's own dozen files, whose time goes into the headers that they share
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  nanobind_add_module(_kernels native/bindings.cpp)
  target_link_libraries(_kernels PRIVATE runtime)
  install(TARGETS _kernels DESTINATION ringmill/device/cpu)
endif()
