# Builds every instance of the table for every target into kernels/, which is installed as package data.

set(script ${CMAKE_CURRENT_LIST_DIR}/build_kernels.py)
set(listing_reader ${CMAKE_CURRENT_LIST_DIR}/listing.py)
set(generated ${CMAKE_BINARY_DIR}/generated)
set(kernels ${CMAKE_BINARY_DIR}/kernels)
file(GLOB tables CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*/instances.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables} ${script})
execute_process(COMMAND ${Python_EXECUTABLE} ${script} sources ${generated} ${kernels}/instances.json
                COMMAND_ERROR_IS_FATAL ANY)
include(${generated}/instances.cmake)
install(FILES ${kernels}/instances.json DESTINATION hrx_runtime/kernels COMPONENT images)

function(add_simulator target)
  list(TRANSFORM gfx11_instances REPLACE ".+" "${generated}/\\0.cpp" OUTPUT_VARIABLE sources)
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${kernels} UNITY_BUILD ON
                                             UNITY_BUILD_BATCH_SIZE 16)
  target_compile_options(${target} PRIVATE -O1)  # the time goes into WMMA, and -O2 doubles the build
  target_link_libraries(${target} PRIVATE hrx_simulator)
  install(TARGETS ${target} DESTINATION hrx_runtime/kernels)
endfunction()
add_simulator(simulator)

# The images are the same for every system and every Python, so a set of wheels builds them once.
if(HRX_IMAGES)
  file(READ ${kernels}/instances.json ours)
  file(READ ${HRX_IMAGES}/instances.json theirs)
  if(NOT ours STREQUAL theirs)
    message(FATAL_ERROR "The images in ${HRX_IMAGES} were built from another table of kernels.")
  endif()
  install(DIRECTORY ${HRX_IMAGES}/ DESTINATION hrx_runtime/kernels PATTERN simulator* EXCLUDE)
  return()
endif()

find_program(HRX_NVCC nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
if(HRX_NVCC)
  set(has_nvcc --has-nvcc)
endif()
execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/choose_targets.py
                        "--amd=${HRX_GFX11_ARCHS}" "--nvidia=${HRX_CUDA_ARCHS}" ${has_nvcc}
                OUTPUT_VARIABLE chosen COMMAND_ERROR_IS_FATAL ANY)
string(JSON amd_archs GET "${chosen}" 0)
string(JSON nvidia_archs GET "${chosen}" 1)
message(STATUS "Building kernels for AMD [${amd_archs}] and NVIDIA [${nvidia_archs}]")
add_custom_target(images)

# One step of the script for one instance. OPTIONS go to the script, and the rest to add_custom_command.
function(add_step step folder name source output)
  cmake_parse_arguments(PARSE_ARGV 5 given "" "" "OPTIONS")
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${Python_EXECUTABLE} ${script} ${step} ${source} ${generated}/${folder}/${name} ${output}
            ${given_OPTIONS} $<$<BOOL:${HRX_WERROR}>:--werror>
    ${given_UNPARSED_ARGUMENTS}
    DEPENDS ${source} ${script}
    COMMENT "Building ${name} for ${folder}"
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

function(add_image_folder folder)
  file(MAKE_DIRECTORY ${kernels}/${folder} ${generated}/${folder})
  add_custom_target(${folder} ALL DEPENDS ${ARGN})
  add_dependencies(images ${folder})
  install(DIRECTORY ${kernels}/${folder} DESTINATION hrx_runtime/kernels COMPONENT images)
endfunction()

# The chips of a generation share each kernel's optimised IR.
function(add_amd_images arch)
  string(SUBSTRING ${arch} 0 5 generation)
  set(ir_folder ir-${generation})
  file(MAKE_DIRECTORY ${generated}/${ir_folder})
  foreach(name IN LISTS gfx11_instances)
    set(ir ${generated}/${ir_folder}/${name}.ll)
    get_source_file_property(has_step ${ir} GENERATED)
    if(NOT has_step)
      add_step(ir ${ir_folder} ${name} ${generated}/${name}.cpp ${ir} DEPFILE ${generated}/${ir_folder}/${name}.d
               OPTIONS --arch=${generation}-generic --clang=${HRX_CLANG})
    endif()
    set(image ${kernels}/${arch}/${name}.hsaco)
    add_step(gfx11 ${arch} ${name} ${ir} ${image} DEPENDS ${listing_reader}
             OPTIONS --arch=${arch} --clang=${HRX_CLANG})
    list(APPEND images ${image})
  endforeach()
  add_image_folder(${arch} ${images})
  # Make would otherwise build a shared file for two targets at once.
  if(NOT CMAKE_GENERATOR MATCHES Ninja AND previous_amd_folder)
    add_dependencies(${arch} ${previous_amd_folder})
  endif()
  set(previous_amd_folder ${arch} PARENT_SCOPE)
endfunction()

foreach(arch IN LISTS amd_archs)
  add_amd_images(${arch})
endforeach()

if(HRX_TESTS)
  include(tests/kernels/programs.cmake)
endif()

if(nvidia_archs)
  foreach(name IN LISTS nvidia_instances)
    set(image ${kernels}/nvidia/${name}.fatbin)
    add_step(nvidia nvidia ${name} ${generated}/${name}.cu ${image} DEPFILE ${generated}/nvidia/${name}.d
             OPTIONS --nvcc=${HRX_NVCC} --archs=${nvidia_archs})
    list(APPEND nvidia_images ${image})
  endforeach()
  add_image_folder(nvidia ${nvidia_images})
endif()
