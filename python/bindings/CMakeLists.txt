find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS
  attention.cpp cpu.cpp direct.cpp exchange.cpp executor.cpp kv_cache.cpp merge.cpp module.cpp positions.cpp view.cpp)
regard_configure(_core)
target_compile_definitions(_core PRIVATE REGARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE regard)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION regard)
