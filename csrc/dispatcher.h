// The way of a call: describe the arrays, find or make the plan for their signature, run it.
#pragma once

#include <unordered_map>

#include "plan.h"

namespace hrx {

struct Parameter {
  std::string name;
  // The axis, counted from the end, that grows from call to call (the keys of a cache); 0 for none.
  int growing_axis;
  // Another argument; plans may depend on whether the two start at one address. -1 for none.
  int may_view;
};

class Dispatcher {
 public:
  // `adapt(index, arguments)` turns a list or a foreign array into something that describe() takes.
  // `make_plan(operands, options)` validates and plans.
  Dispatcher(std::vector<Parameter> parameters, py::object adapt, py::object make_plan);

  py::object call(const py::tuple& arguments, const py::tuple& options);
  std::vector<Operand> describe_all(const py::tuple& arguments) const;
  std::size_t cached_plans() const { return plans_.size(); }
  void forget_plans();

 private:
  std::shared_ptr<Plan> find_plan(const std::vector<Operand>& operands, const py::tuple& options);
  std::string signature(const std::vector<Operand>& operands, bool any_length) const;

  std::vector<Parameter> parameters_;
  py::object adapt_, make_plan_;
  std::unordered_map<std::string, std::shared_ptr<Plan>> plans_;
};

}  // namespace hrx
