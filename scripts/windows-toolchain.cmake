# Builds for Windows on Linux, with ziglang's clang. What it links needs only Windows's own C runtime.
# The variable HRX_ZIG in the environment names the zig program.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER $ENV{HRX_ZIG} c++ -target x86_64-windows-gnu)
set(CMAKE_RC_COMPILER $ENV{HRX_ZIG})  # CMake wants one, though there are no resources
# Python's headers define MS_WIN64 only for Microsoft's compiler. zig spends minutes building its libraries for
# each choice of the other two flags, so CMake's own trials get the same.
set(CMAKE_CXX_FLAGS_INIT "-DMS_WIN64 -O2 -s")
set(CMAKE_TRY_COMPILE_CONFIGURATION Release)
