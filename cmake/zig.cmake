# A toolchain file for macOS and Windows, from the package ziglang. It takes REGARD_ZIG, the program,
# and REGARD_ZIG_TARGET, such as x86_64-windows-gnu or aarch64-macos.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES REGARD_ZIG REGARD_ZIG_TARGET)
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${REGARD_ZIG_TARGET})
if(REGARD_ZIG_TARGET MATCHES windows)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_CROSSCOMPILING_EMULATOR ${CMAKE_COMMAND} -E env WINEDEBUG=-all WINEPATH=${CMAKE_BINARY_DIR} LC_ALL=C.UTF-8 wine)
else()
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL true) # Nothing is installed.
  # GoogleTest needs these, and zig's <float.h> leaves them out once <math.h> has been read.
  set(CMAKE_CXX_FLAGS_INIT "-DFLT_MAX=__FLT_MAX__ -DDBL_MAX=__DBL_MAX__")
endif()

# CMake wants a program of its own for each tool.
foreach(tool cc c++ ar ranlib)
  set(target "")
  if(tool MATCHES "^c")
    set(target "-target ${REGARD_ZIG_TARGET} -fno-sanitize=undefined")
  endif()
  file(WRITE ${CMAKE_BINARY_DIR}/zig-${tool} "#!/bin/sh\nexec '${REGARD_ZIG}' ${tool} ${target} \"$@\"\n")
  file(CHMOD ${CMAKE_BINARY_DIR}/zig-${tool} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endforeach()
set(CMAKE_C_COMPILER ${CMAKE_BINARY_DIR}/zig-cc)
set(CMAKE_CXX_COMPILER ${CMAKE_BINARY_DIR}/zig-c++)
set(CMAKE_AR ${CMAKE_BINARY_DIR}/zig-ar CACHE FILEPATH "")
set(CMAKE_RANLIB ${CMAKE_BINARY_DIR}/zig-ranlib CACHE FILEPATH "")
