find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# By default nanobind optimises for size, which slows small calls.
nanobind_add_module(_core NOMINSIZE NB_STATIC NB_SUPPRESS_WARNINGS ${sources})
set_target_properties(_core PROPERTIES UNITY_BUILD ${REGARD_UNITY} UNITY_BUILD_BATCH_SIZE 0)
regard_configure(_core)
target_compile_definitions(_core PRIVATE REGARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE regard)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION regard COMPONENT python EXCLUDE_FROM_ALL)
