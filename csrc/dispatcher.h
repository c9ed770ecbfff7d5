// The way of a call: describe the arrays, find or make the plan for their signature, run it.
#pragma once

#include <optional>
#include <unordered_map>

#include "plan.h"

namespace hrx {

struct Parameter {
  std::string name;
  // The axis, counted from the end, that grows from call to call (the keys of a cache); 0 for none.
  int growing_axis;
  // Another argument; plans may depend on whether the two start at one address. -1 for none.
  int may_view;
  // The axis that holds the call's tokens, from the end if negative. The first argument's gives their total.
  std::optional<int> token_axis;
};

class Dispatcher {
 public:
  // `adapt(index, arguments)` turns a list or a foreign array into something that describe() takes.
  // `make_plan(operands, options)` validates and plans. Token axes count only in calls that give the argument
  // `packed_by`, or in all if it is -1. `differentiate(arguments, options)` stands in for a valid call that
  // needs a gradient.
  Dispatcher(std::vector<Parameter> parameters, int packed_by, py::object adapt, py::object make_plan,
             py::object differentiate);

  py::object call(const py::tuple& arguments, const py::tuple& options);
  std::vector<Operand> describe_all(const py::tuple& arguments, bool takes_gradients) const;
  // The operands as they would be with the most tokens of their bucket. Empty if the call is in no bucket.
  std::vector<Operand> widened(const std::vector<Operand>& operands) const;
  std::size_t cached_plans() const { return plans_.size(); }
  void forget_plans();

 private:
  std::shared_ptr<Plan> find_plan(const std::vector<Operand>& operands, const py::tuple& options);
  std::string signature(const std::vector<Operand>& operands, bool any_length, bool any_total) const;

  std::vector<Parameter> parameters_;
  int packed_by_;
  py::object adapt_, make_plan_, differentiate_;
  std::unordered_map<std::string, std::shared_ptr<Plan>> plans_;
};

}  // namespace hrx
