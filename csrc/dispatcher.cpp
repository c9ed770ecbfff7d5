#include "dispatcher.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "interception.h"

namespace hrx {
namespace {

// A plan's size follows its number of arrays, which has no limit in a merge.
std::size_t most_plans(std::size_t arrays) { return std::clamp<std::size_t>(16384 / (arrays + 1), 4, 1024); }

template <class... Values>
void append(std::string& key, Values... values) {
  char bytes[(sizeof values + ...)], *end = bytes;
  ((std::memcpy(end, &values, sizeof values), end += sizeof values), ...);
  key.append(bytes, sizeof bytes);
}

// Types are part of the key, so a value that validation would refuse never meets another's plan.
// Returns false for a value that has no key; such a call is planned afresh.
bool append_option(std::string& key, py::handle option, int depth = 0) {
  PyObject* value = option.ptr();
  if (value == Py_None || PyBool_Check(value)) {
    append(key, value == Py_None ? 'n' : value == Py_True ? 't' : 'f');
  } else if (PyFloat_Check(value)) {
    append(key, 'r', PyFloat_AS_DOUBLE(value));
  } else if (PyLong_Check(value)) {
    int overflow;
    append(key, 'i', PyLong_AsLongLongAndOverflow(value, &overflow));
    return overflow == 0;
  } else if (PyUnicode_Check(value)) {
    const auto text = option.cast<std::string_view>();
    append(key, 's', text.size());
    key += text;
  } else if (depth > 2) {
    return false;
  } else if (PyTuple_Check(value) || PyList_Check(value)) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(value);
    append(key, '(', size);
    for (Py_ssize_t i = 0; i < size; ++i) {
      if (!append_option(key, PySequence_Fast_GET_ITEM(value, i), depth + 1)) return false;
    }
  } else {
    static const py::handle numpy_scalar = py::object(py::module_::import("numpy").attr("generic")).release();
    append(key, 'g', Py_TYPE(value));
    return py::isinstance(option, numpy_scalar) && append_option(key, option.attr("item")(), depth + 1);
  }
  return true;
}

// -1 for none.
int token_axis_of(const Operand& operand, const Parameter& parameter) {
  if (!operand.present() || !parameter.token_axis) return -1;
  const int axis = *parameter.token_axis + (*parameter.token_axis < 0 ? operand.rank : 0);
  return axis >= 0 && axis < operand.rank ? axis : -1;
}

}  // namespace

Dispatcher::Dispatcher(std::vector<Parameter> parameters, int packed_by, py::object adapt,
                       py::object make_plan, py::object differentiate)
    : parameters_(std::move(parameters)),
      packed_by_(packed_by),
      adapt_(std::move(adapt)),
      make_plan_(std::move(make_plan)),
      differentiate_(std::move(differentiate)) {}

py::object Dispatcher::call(const py::tuple& arguments, const py::tuple& options) {
  if (const py::handle interceptor = Interception::interceptor()) {
    return call_python(interceptor, this, arguments, options);
  }
  std::vector<Operand> operands = describe_all(arguments, true);
  const std::shared_ptr<Plan> plan = find_plan(operands, options);
  if (std::ranges::any_of(operands, &Operand::needs_gradient))
    return call_python(differentiate_, arguments, options);
  return plan->run(arguments, std::move(operands));
}

std::vector<Operand> Dispatcher::describe_all(const py::tuple& arguments, bool takes_gradients) const {
  constexpr std::size_t kUsualBuffers = 6;
  if (arguments.size() != parameters_.size()) throw py::value_error("wrong number of arrays");
  std::vector<Operand> operands;
  operands.reserve(parameters_.size() + kUsualBuffers);
  operands.resize(parameters_.size());
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const py::handle argument = PyTuple_GET_ITEM(arguments.ptr(), i);
    if (argument.is_none()) continue;
    operands[i] = (takes_gradients ? describe_with_gradient : describe)(argument, parameters_[i].name);
    if (!operands[i].present())
      operands[i] = describe(call_python(adapt_, i, arguments), parameters_[i].name);
  }
  return operands;
}

// A bucket holds the totals between two powers of two. Those are planned exactly: they are the usual full
// step, and where the choice of kernels changes.
std::vector<Operand> Dispatcher::widened(const std::vector<Operand>& operands) const {
  const int lead_axis = token_axis_of(operands.at(0), parameters_[0]);
  if (lead_axis < 0 || (packed_by_ >= 0 && !operands.at(packed_by_).present())) return {};
  const i64 tokens = operands[0].shape[lead_axis];
  if (std::popcount<u64>(tokens) < 2) return {};
  const i64 most = std::bit_ceil<u64>(tokens) - 1;

  std::vector<Operand> wide = operands;
  for (std::size_t i = 0; i < wide.size(); ++i) {
    if (!wide[i].present() || !parameters_.at(i).token_axis) continue;
    const int axis = token_axis_of(wide[i], parameters_[i]);
    if (axis < 0 || wide[i].shape[axis] != tokens) return {};  // for validation to judge
    wide[i].resize(axis, most);
  }
  return wide;
}

// Destroying a plan can run Python code, which must not find the map half cleared.
void Dispatcher::forget_plans() { std::exchange(plans_, {}); }

std::shared_ptr<Plan> Dispatcher::find_plan(const std::vector<Operand>& operands, const py::tuple& options) {
  std::string options_key;
  options_key.reserve(128);
  const bool cacheable = append_option(options_key, options);
  if (const char* disabled = std::getenv("HRX_DISABLE")) options_key += disabled;
  const std::vector<Operand> wide = widened(operands);
  const auto key = [&](bool any_length, bool any_total) {
    return signature(any_total ? wide : operands, any_length, any_total) + options_key;
  };
  for (const bool any_total : {true, false}) {
    if (!cacheable || (any_total && wide.empty())) continue;
    for (const bool any_length : {true, false}) {
      const auto found = plans_.find(key(any_length, any_total));
      if (found != plans_.end()) return found->second;
    }
  }
  auto plan = call_python(make_plan_, operands, options).cast<std::shared_ptr<Plan>>();
  if (cacheable) {
    if (plans_.size() >= most_plans(parameters_.size())) forget_plans();
    plans_[key(plan->any_length, plan->token_axis.has_value())] = plan;
  }
  return plan;
}

// With `any_length`, the growing axes count only by their length's power of two, and a stride that is a
// multiple of their span by that multiple. A cache that is sliced longer or concatenated then keeps its plan.
std::string Dispatcher::signature(const std::vector<Operand>& operands, bool any_length,
                                  bool any_total) const {
  std::string key;
  key.reserve(768);
  append(key, any_length, any_total);
  i64 length = -1;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands[i];
    append(key, static_cast<char>(operand.framework));
    if (!operand.present()) continue;
    append(key, operand.dtype, operand.device, operand.writable, static_cast<char>(operand.rank),
           static_cast<char>(operand.alignment_bytes()));

    if (parameters_[i].may_view >= 0) append(key, operand.data == operands[parameters_[i].may_view].data);

    int growing = any_length && parameters_[i].growing_axis ? operand.rank + parameters_[i].growing_axis : -1;
    if (growing >= 0 && length < 0) length = operand.shape[growing];
    if (growing >= 0 && (operand.shape[growing] != length || length < 2)) growing = -1;
    const i64 span_bytes = growing < 0 ? 0 : std::abs(length * operand.stride_bytes[growing]);
    for (int axis = 0; axis < operand.rank; ++axis) {
      const i64 stride_bytes = operand.stride_bytes[axis];
      const bool scales = axis != growing && span_bytes != 0 && stride_bytes % span_bytes == 0;
      append(key, axis == growing ? -static_cast<i64>(std::bit_ceil<u64>(length)) : i64{operand.shape[axis]},
             scales, scales ? stride_bytes / span_bytes : stride_bytes);
    }
  }
  return key;
}

}  // namespace hrx
