# Links the library as a shared one, and compares what that exports with exported_symbols.txt.
# Programs built against a release use these symbols, so the list may only grow.
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${compiler} -shared -o exports.so
  -Wl,--version-script=${source}/cmake/exports.map -Wl,--whole-archive ${library} -Wl,--no-whole-archive)
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND nm --dynamic --defined-only --demangle --just-symbols exports.so
  COMMAND ${CMAKE_COMMAND} -E env LC_ALL=C sort --unique OUTPUT_FILE exported_symbols.txt)
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND diff ${source}/tests/exported_symbols.txt exported_symbols.txt)
