function(add_check name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_check(overlap overlap_test.cpp hrx_launcher)
add_check(wave wave_test.cpp hrx_simulator)

# The fibers that processors other than x86-64 use.
list(TRANSFORM simulator_sources PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE portable_sources)
add_check(wave_portable "wave_test.cpp;${portable_sources}" Threads::Threads)
target_compile_definitions(wave_portable PRIVATE HRX_SIMULATOR HRX_PORTABLE_FIBERS)
