# setup.py runs this for the op and both Python modules, and runtime/pyproject.toml for the runtime's module alone.
# `make test-native` and its relatives run it for the C++ tests. Only the op needs more of TensorFlow than Highway's
# headers.
cmake_minimum_required(VERSION 3.24)
project(model_modifier LANGUAGES CXX)

set(TF_ROOT "" CACHE PATH "The folder of the tensorflow Python package")
set(JSON_ROOT "" CACHE PATH "A folder with nlohmann/json.hpp, if it is not installed beside TensorFlow")
option(MM_OP "Build the op library and the Python modules" ON)
option(MM_TESTS "Build the C++ tests" OFF)
option(MM_WERROR "Treat warnings as errors" OFF)
set(MM_SANITIZE "" CACHE STRING "A list of sanitizers")

if(MM_OP OR SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
# package_folder(VARIABLE PACKAGE) finds an installed Python package without importing it.
function(package_folder variable package)
  execute_process(OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])")
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()
if(SKBUILD)
  package_folder(TF_ROOT tensorflow)
  package_folder(JSON_ROOT nlohmann_json)
  string(APPEND JSON_ROOT /include)
endif()

find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
  PATHS ENV HIGHWAY_INCLUDE_DIR ${TF_ROOT}/include/external/com_google_highway)
if(NOT HIGHWAY_INCLUDE_DIR)
  message(FATAL_ERROR "The TensorFlow in '${TF_ROOT}' has no Highway headers. "
    "Set the environment variable HIGHWAY_INCLUDE_DIR to a folder with hwy/highway.h, version 1.3 or later.")
endif()

find_path(JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED NO_CMAKE_FIND_ROOT_PATH
  HINTS ${JSON_ROOT} ${TF_ROOT}/../nlohmann_json/include)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_definitions(NDEBUG)
add_compile_options(-O3 -Wall -Wextra -fno-math-errno -fno-semantic-interposition $<$<BOOL:${MM_WERROR}>:-Werror>)
foreach(sanitizer ${MM_SANITIZE})
  add_compile_options(-O1 -g1 -fsanitize=${sanitizer} -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${sanitizer})
endforeach()
include_directories(csrc)
include_directories(SYSTEM ${JSON_INCLUDE_DIR})
find_package(Threads REQUIRED)

# add_path(NAME FLAGS...) compiles the kernels for one instruction set. csrc/kernels/dispatch.cc picks among them.
function(add_path name)
  add_library(path_${name} OBJECT EXCLUDE_FROM_ALL csrc/kernels/path.cc)
  target_include_directories(path_${name} SYSTEM PRIVATE ${HIGHWAY_INCLUDE_DIR})
  target_compile_definitions(path_${name} PRIVATE
    MM_PATH=${name} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES HWY_IS_DEBUG_BUILD=0)
  # Without contraction, every tile shape rounds alike, so a row's result does not depend on its place in a batch.
  target_compile_options(path_${name} PRIVATE -ffp-contract=off ${ARGN})
  set(PATH_OBJECTS ${PATH_OBJECTS} $<TARGET_OBJECTS:path_${name}> PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mbmi -mbmi2 -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl)
  set(VNNI ${AVX512} -mavx512vnni -DMM_INT8_DOT)
  set(BF16 ${VNNI} -mavx512bf16 -DMM_BFLOAT16_DOT)
  add_path(baseline -march=x86-64)
  add_path(avx2 ${AVX2})
  add_path(avx2_zen ${AVX2} -DMM_WINOGRAD)
  add_path(avx_vnni ${AVX2} -mavxvnni -DMM_INT8_DOT)
  add_path(avx512 ${AVX512})
  add_path(avx512_vnni ${VNNI})
  add_path(avx512_bf16 ${BF16})
  add_path(avx512_zen ${BF16} -DMM_WINOGRAD)
  add_path(amx ${BF16} -mamx-tile -mamx-int8 -mamx-bf16 -DMM_AMX)
else()
  add_path(baseline -march=armv8-a)
  add_path(neon_dot -march=armv8.2-a+dotprod -DMM_INT8_DOT)
  add_path(neon_bf16 -march=armv8.2-a+dotprod+bf16+i8mm -DMM_INT8_DOT -DMM_BFLOAT16_DOT -DMM_ARM_MATRIX)
endif()

file(GLOB ENCODER_SOURCES CONFIGURE_DEPENDS csrc/kernels/*.cc csrc/description/*.cc csrc/encoder/*.cc)
list(FILTER ENCODER_SOURCES EXCLUDE REGEX "/path\\.cc$")
add_library(encoder STATIC ${ENCODER_SOURCES} ${PATH_OBJECTS})
set_source_files_properties(csrc/description/description.cc csrc/description/field.cc PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(encoder PUBLIC Threads::Threads)

if(MM_OP OR SKBUILD)
  find_package(pybind11 CONFIG REQUIRED)
  add_library(model_bindings OBJECT csrc/python/model_bindings.cc)
  target_link_libraries(model_bindings PRIVATE pybind11::module)
  target_compile_options(model_bindings PRIVATE -O1 -fvisibility=hidden)

  # The runtime's module keeps its symbols to itself, since the op's library may be in the same process.
  pybind11_add_module(_encoder NO_EXTRAS csrc/python/runtime_module.cc)
  target_compile_options(_encoder PRIVATE -O1)
  target_link_libraries(_encoder PRIVATE model_bindings encoder)
  target_link_options(_encoder PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS _encoder DESTINATION model_modifier_runtime)
endif()

if(MM_OP)
  file(GLOB OP_SOURCES CONFIGURE_DEPENDS csrc/op/*.cc)
  add_library(bert_op SHARED ${OP_SOURCES})
  target_include_directories(bert_op SYSTEM PRIVATE ${TF_ROOT}/include)
  target_compile_definitions(bert_op PRIVATE _GLIBCXX_USE_CXX11_ABI=1 EIGEN_MAX_ALIGN_BYTES=64)
  target_compile_options(bert_op PRIVATE -O1)
  if(MM_SANITIZE)
    # Abseil's tables must keep the layout that TensorFlow was built with, and GCC's null checks break their constexpr.
    target_compile_options(bert_op PRIVATE
      -DNDEBUG_SANITIZER -fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
  endif()
  target_link_libraries(bert_op PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,encoder> ${TF_ROOT}/libtensorflow_framework.so.2)
  target_link_options(bert_op PRIVATE
    LINKER:--no-undefined LINKER:--version-script=${CMAKE_SOURCE_DIR}/csrc/op/exports.map)

  pybind11_add_module(_native NO_EXTRAS csrc/python/module.cc)
  target_compile_options(_native PRIVATE -O1)
  target_link_libraries(_native PRIVATE model_bindings bert_op)
  set_target_properties(bert_op _native PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../tensorflow")
endif()

if(MM_TESTS)
  add_path(amx_model -DMM_AMX -DMM_AMX_MODEL)
  file(GLOB TEST_SOURCES CONFIGURE_DEPENDS csrc/tests/*.cc)
  add_executable(native_tests ${TEST_SOURCES} $<TARGET_OBJECTS:path_amx_model>)
  target_compile_options(native_tests PRIVATE -O1)
  target_link_libraries(native_tests PRIVATE encoder)
endif()
