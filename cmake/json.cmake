# Sets REGARD_JSON_INCLUDE. nlohmann/json is only headers, and private to the build.
find_package(nlohmann_json 3.11 CONFIG QUIET)
if(nlohmann_json_FOUND)
  get_target_property(folders nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
endif()
# Under pip it is a build requirement, which brings no CMake package.
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nlohmann_json/include OUTPUT_VARIABLE from_pip)
find_path(json_folder nlohmann/json.hpp HINTS ${folders} ${from_pip} NO_CACHE)
if(NOT json_folder)
  message(FATAL_ERROR "Regard needs nlohmann/json 3.11 or later. On Debian: apt-get install nlohmann-json3-dev")
endif()

# Through a link, so that a cross compiler sees none of the host's other headers.
set(REGARD_JSON_INCLUDE ${PROJECT_BINARY_DIR}/json)
file(MAKE_DIRECTORY ${REGARD_JSON_INCLUDE})
file(CREATE_LINK ${json_folder}/nlohmann ${REGARD_JSON_INCLUDE}/nlohmann SYMBOLIC)
