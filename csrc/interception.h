// A mode in which a thread's calls are handed to Python instead of being run.
#pragma once

#include <pybind11/stl.h>

#include <utility>

#include "interpreter.h"

namespace hrx {

// The base of a context manager. Python raises an interrupt between any two bytecodes, even before the first
// of an `__exit__`, so no Python code runs while the mode is half on. A subclass has:
//   _intercept(dispatcher, arguments, options), which stands in for each call;
//   _switches(), pairs of built-in callables that turn other modes on and off along with this one.
class Interception {
 public:
  // This thread's, or null.
  static py::handle interceptor() { return current_; }

  bool active() const { return active_; }

  static py::object enter(py::object self) {
    auto& mode = self.cast<Interception&>();
    py::object intercept = self.attr("_intercept");
    const auto switches =
        call_python(self.attr("_switches")).cast<std::vector<std::pair<py::object, py::object>>>();
    if (mode.active_) throw std::runtime_error("this graph is already being recorded");
    mode.active_ = true;
    mode.previous_ = std::exchange(current_, intercept.release().ptr());
    try {
      for (const auto& [on, off] : switches) {
        on();
        mode.switches_off_.push_back(off);
      }
    } catch (...) {
      mode.exit({});
      throw;
    }
    return self;
  }

  void exit(const py::args&) {
    if (!std::exchange(active_, false)) return;
    const auto own = py::reinterpret_steal<py::object>(std::exchange(current_, previous_));
    const auto switches = std::exchange(switches_off_, {});
    for (auto off = switches.rbegin(); off != switches.rend(); ++off) (*off)();
  }

 private:
  static inline thread_local PyObject* current_ = nullptr;
  PyObject* previous_ = nullptr;
  std::vector<py::object> switches_off_;
  bool active_ = false;
};

}  // namespace hrx
