# What the kernel tests need beyond the package. hip/kernels.cmake includes this.

add_simulator(simulator_gfx12)
target_compile_definitions(simulator_gfx12 PRIVATE HRX_SIMULATE_GFX12)

foreach(arch IN LISTS amd_archs)
  install(DIRECTORY ${generated}/${arch} DESTINATION hrx_runtime/kernels/listings FILES_MATCHING PATTERN *.s)
endforeach()

enable_testing()
foreach(program counters layout wmma)
  foreach(family gfx11 gfx12)
    add_executable(${program}_${family} tests/cpp/${program}_test.cpp)
    target_link_libraries(${program}_${family} PRIVATE hrx_simulator)
    add_test(NAME ${program}_${family} COMMAND ${program}_${family})
  endforeach()
  target_compile_definitions(${program}_gfx12 PRIVATE HRX_SIMULATE_GFX12)
endforeach()
