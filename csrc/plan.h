// Everything that a call does once its signature is known: check, allocate, launch.
//
// Arrays are named by slot: the call's arguments first, then the plan's own buffers.
#pragma once

#include <optional>
#include <stdexcept>
#include <vector>

#include "launch_sequence.h"

namespace hrx {

struct AliasError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct AliasRule {
  std::vector<std::string> names;  // of the arguments
  std::vector<int> written;
  std::vector<std::pair<int, int>> in_place;  // (written, read): these may be the very same view

  void check(const std::vector<Operand>& arguments) const;
};

struct Buffer {
  // Returns a new array of the caller's framework. None: the buffer lies in the plan's workspace.
  // With a token axis, it takes the call's total and returns such a function.
  py::object allocate;
  i64 workspace_offset_bytes;
  Operand layout;
  std::optional<int> token_axis;  // it takes each call's own total
};

struct Plan {
  LaunchSequence launches;
  py::object allocate_workspace;  // None if no buffer needs it
  i64 workspace_bytes;
  std::vector<Buffer> buffers;
  AliasRule aliases;
  std::vector<py::object> hooks;         // (arguments, their descriptions), before anything is written
  std::vector<py::object> costly_hooks;  // likewise, under HRX_CHECK
  std::vector<int> results;              // one is returned bare, several as a tuple
  py::object wrap_result;                // None, or (array, arguments) -> an array of the caller's kind
  bool any_length;                       // holds for every length in the bucket of the growing axes
  // The first argument's, if the plan holds for a bucket of token totals.
  std::optional<int> token_axis;

  py::object run(const py::tuple& arguments, std::vector<Operand> slots);
};

}  // namespace hrx
