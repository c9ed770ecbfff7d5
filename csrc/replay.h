// A compiled graph: every launch and callback of a step, run in one call.
#pragma once

#include <variant>

#include "anchor.h"
#include "plan.h"

namespace hrx {

// An array of the caller's that the graph uses.
struct Outside {
  std::string name;
  Operand recorded;
  bool written;
};

// Launches with nothing between them.
struct Stage {
  LaunchSequence launches;
  std::vector<Operand> slots;
  std::vector<std::pair<int, int>> moving;  // (slot, input): the slot is a view of that input
};

struct Callback {
  py::function function;  // gets the run's replacements
  bool costly;            // called only under HRX_CHECK
};

// Refuses to go on if an array that the next steps use is no longer where they point.
struct Inspection {
  struct Item {
    Anchor anchor;
    std::string name;
    int input;  // which one it is a view of, or -1
  };
  std::vector<Item> items;
};

class Replay {
 public:
  using Step = std::variant<std::shared_ptr<Stage>, Callback, Inspection>;

  // A run may replace `inputs`, by name. `adapt(name, array)` describes what describe() does not know.
  Replay(std::vector<Step> steps, std::vector<Outside> inputs, std::vector<Outside> fixed, py::object adapt);

  void run(const py::dict& replacements);

 private:
  std::vector<Operand> describe_inputs(const py::dict& replacements) const;
  void check_apart(const std::vector<Operand>& arrays, std::size_t moved) const;
  void inspect(const Inspection& inspection, const std::vector<Operand>& arrays) const;
  void move_inputs(const std::vector<Operand>& arrays);

  std::vector<Step> steps_;
  std::vector<Outside> inputs_, fixed_;
  py::object adapt_;
  std::vector<char*> addresses_;  // of the inputs, as the slots now have them
  int running_in_ = 0;            // the process_generation of the run that is under way
};

}  // namespace hrx
