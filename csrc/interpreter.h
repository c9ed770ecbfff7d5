// Lets a call survive what the process does around it: exiting, and forking.
#pragma once

#include <pybind11/pybind11.h>

#ifndef _WIN32
#include <pthread.h>
#include <unistd.h>
#endif

#include <exception>
#include <thread>

namespace hrx {

namespace py = pybind11;

// Calls Python. An unwinding thread stops here, before our frames drop their references without the GIL.
template <class... Arguments>
py::object call_python(py::handle function, Arguments&&... arguments) {
  const py::tuple packed = py::make_tuple<py::return_value_policy::automatic_reference>(arguments...);
  PyObject* result = [&]() noexcept { return PyObject_Call(function.ptr(), packed.ptr(), nullptr); }();
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Rises in each forked child, which has none of its parent's other threads.
inline int process_generation = 1;

#ifdef _WIN32

// It has no fork, and ends a thread without unwinding its stack.
inline void watch_the_process() {}

#else

// Before 3.14, an exiting Python ends a daemon thread that asks for the GIL by unwinding its stack. At a
// destructor, ours or an array library's, that calls std::terminate. This makes the thread wait there for the
// end of the process, as 3.14 does.
inline void park_threads_that_python_ends() {
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler previous = std::set_terminate([] {
    while (!Py_IsInitialized() && std::this_thread::get_id() != exiting && !std::current_exception()) pause();
    previous();
  });
}

inline void watch_the_process() {
  py::module_::import("atexit").attr("register")(py::cpp_function(park_threads_that_python_ends));
  pthread_atfork(nullptr, nullptr, [] { ++process_generation; });
}

#endif

}  // namespace hrx
