// hrx_runtime._native. hrx_runtime/_native.pyi lists what it holds.
#include <pybind11/stl.h>

#include <array>
#include <bit>

#include "attention/params.h"
#include "dispatcher.h"
#include "dlpack.h"
#include "gradients/row_division.h"
#include "interception.h"
#include "replay.h"

namespace hrx {
namespace {

py::tuple per_axis(const Operand& operand, const std::int64_t* values) {
  return py::tuple(py::cast(std::vector<std::int64_t>(values, values + operand.rank)));
}

const char* name_of(Framework framework) {
  constexpr const char* kNames[] = {"absent", "numpy", "torch", "cupy", "dlpack"};
  return kNames[static_cast<int>(framework)];
}

Operand make_layout(const std::string& dtype, const std::vector<i64>& shape,
                    const std::vector<i64>& stride_bytes) {
  Operand layout;
  layout.dtype = dtype_named(dtype);
  set_rank(layout, shape.size(), "an array");
  for (int axis = 0; axis < layout.rank; ++axis) {
    layout.shape[axis] = shape[axis];
    layout.stride_bytes[axis] = stride_bytes.at(axis);
  }
  return layout;
}

// Memory that is known by its address alone, as DLPack's is.
Operand make_operand(u64 address, std::pair<int, int> device, const std::string& dtype, int element_bytes,
                     const std::vector<i64>& shape, const std::vector<i64>& stride_bytes, bool writable) {
  Operand operand = make_layout(dtype, shape, stride_bytes);
  operand.framework = Framework::dlpack;
  operand.data = reinterpret_cast<char*>(address);
  operand.device = {static_cast<Platform>(device.first), device.second};
  operand.element_bytes = element_bytes;
  operand.other_dtype = py::str(dtype);
  operand.writable = writable;
  return operand;
}

void bind_operands(py::module_& module) {
  py::class_<Operand>(module, "Operand")
      .def(py::init(&make_operand))
      .def("overlaps", &Operand::overlaps)
      .def("same_as", [](const Operand& self, const Operand& other) { return self.same_as(other); })
      .def_readonly("element_bytes", &Operand::element_bytes)
      .def_property_readonly("framework", [](const Operand& self) { return name_of(self.framework); })
      .def_property_readonly("dtype", dtype_name)
      .def_property_readonly("shape", [](const Operand& self) { return per_axis(self, self.shape); })
      .def_property_readonly("stride_bytes",
                             [](const Operand& self) { return per_axis(self, self.stride_bytes); })
      .def_property_readonly("alignment_bytes", &Operand::alignment_bytes)
      .def_property_readonly("device",
                             [](const Operand& self) {
                               return std::pair(static_cast<int>(self.device.platform), self.device.index);
                             })
      .def_property_readonly("address", [](const Operand& self) { return reinterpret_cast<u64>(self.data); })
      .def_readonly("writable", &Operand::writable);
  module.def("describe", describe);
  module.def("framework_name", [](py::handle array) { return name_of(framework_of(array)); });
  module.def("relabel_as_bfloat16", relabel_as_bfloat16);
}

void bind_drivers(py::module_& module) {
  py::class_<Kernel>(module, "Kernel").def_readonly("dynamic_shared_bytes", &Kernel::dynamic_shared_bytes);
  py::class_<DeviceFacts>(module, "DeviceFacts")
      .def_readonly("compute_units", &DeviceFacts::compute_units)
      .def_readonly("l2_bytes", &DeviceFacts::l2_bytes);
  py::class_<Driver, std::shared_ptr<Driver>>(module, "Driver")
      .def("architecture", &Driver::architecture)
      .def("facts", &Driver::facts)
      .def("runtime_version", &Driver::runtime_version)
      .def("load", &Driver::load);
  py::class_<Library>(module, "Library").def(py::init<std::vector<std::string>, std::string>());
  module.def("loaded_libraries", [] {
    py::list paths;  // as bytes, since a stranger's name need not be UTF-8
    for (const std::string& path : loaded_libraries()) paths.append(py::bytes(path));
    return paths;
  });
  module.def("open_cuda", open_cuda);
  module.def("open_hip", open_hip);
  module.def("open_simulator", open_simulator);
}

Buffer make_buffer(py::object allocate, i64 workspace_offset_bytes, const std::string& dtype,
                   const std::vector<i64>& shape, const std::vector<i64>& stride_bytes,
                   std::optional<int> token_axis) {
  return {std::move(allocate), workspace_offset_bytes, make_layout(dtype, shape, stride_bytes), token_axis};
}

Plan make_plan(std::shared_ptr<Driver> driver, py::object current_stream, py::object allocate_workspace,
               i64 workspace_bytes, std::vector<Buffer> buffers, std::vector<Launch> launches,
               AliasRule aliases, std::vector<py::object> hooks, std::vector<py::object> costly_hooks,
               std::vector<int> results, py::object wrap_result, bool any_length,
               std::optional<int> token_axis) {
  return {{driver, current_stream, launches},
          allocate_workspace,
          workspace_bytes,
          buffers,
          aliases,
          hooks,
          costly_hooks,
          results,
          wrap_result,
          any_length,
          token_axis};
}

std::shared_ptr<Stage> make_stage(std::shared_ptr<Driver> driver, py::object current_stream,
                                  std::vector<Launch> launches, std::vector<Operand> slots,
                                  std::vector<std::pair<int, int>> moving) {
  return std::make_shared<Stage>(Stage{{driver, current_stream, launches}, slots, moving});
}

py::bytes packed_arguments(const Launch& launch, const std::vector<Operand>& slots) {
  PackedLaunch packed;
  launch.pack(slots, packed);
  return {reinterpret_cast<const char*>(packed.params.data()), packed.params.size()};
}

py::dict describe_layouts() {
  py::dict all;
  for (const auto& [name, layout] : layouts()) {
    py::dict fields;
    for (const auto& [field_name, field] : layout.fields) {
      fields[field_name.c_str()] = std::pair(field.offset_bytes, field.size_bytes);
    }
    all[name.c_str()] = py::make_tuple(layout.size_bytes, fields);
  }
  return all;
}

void bind_plans(py::module_& module) {
  using namespace py::literals;
  auto& alias_error = py::register_exception<AliasError>(module, "AliasError", PyExc_ValueError);
  alias_error.attr("__module__") = "hrx_runtime";
  alias_error.attr("__doc__") = "An array that would be written shares a byte with another argument.";

  py::class_<Launch>(module, "Launch")
      .def(py::init<Kernel, const py::object&, const std::string&, const py::dict&>())
      .def(py::init<py::function, std::vector<int>>())
      .def("arguments", packed_arguments);
  py::class_<Buffer>(module, "Buffer").def(py::init(&make_buffer));
  py::class_<AliasRule>(module, "AliasRule")
      .def(py::init<std::vector<std::string>, std::vector<int>, std::vector<std::pair<int, int>>>())
      .def("check", &AliasRule::check);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init(&make_plan), "driver"_a, "current_stream"_a, "allocate_workspace"_a, "workspace_bytes"_a,
           "buffers"_a, "launches"_a, "aliases"_a, "hooks"_a, "costly_hooks"_a, "results"_a, "wrap_result"_a,
           "any_length"_a, "token_axis"_a);
  py::class_<Parameter>(module, "Parameter").def(py::init<std::string, int, int, std::optional<int>>());
  py::class_<Dispatcher>(module, "Dispatcher")
      .def(py::init<std::vector<Parameter>, int, py::object, py::object, py::object>())
      .def("call", &Dispatcher::call)
      .def("describe_all", &Dispatcher::describe_all, py::arg(), py::arg("takes_gradients") = false)
      .def("widened", &Dispatcher::widened)
      .def("cached_plans", &Dispatcher::cached_plans)
      .def("forget_plans", &Dispatcher::forget_plans);
  py::class_<Interception>(module, "Interception")
      .def(py::init<>())
      .def("__enter__", &Interception::enter)
      .def("__exit__", &Interception::exit)
      .def_property_readonly("_active", &Interception::active);
  module.def("layouts", describe_layouts);
}

void bind_replay(py::module_& module) {
  py::class_<Outside>(module, "Outside").def(py::init<std::string, Operand, bool>());
  py::class_<Stage, std::shared_ptr<Stage>>(module, "Stage").def(py::init(&make_stage));
  py::class_<Callback>(module, "Callback").def(py::init<py::function, bool>());
  py::class_<Anchor>(module, "Anchor").def(py::init<py::handle>()).def("moved", &Anchor::moved);
  py::class_<Inspection::Item>(module, "Inspected").def(py::init<Anchor, std::string, int>());
  py::class_<Inspection>(module, "Inspection").def(py::init<std::vector<Inspection::Item>>());
  py::class_<Replay>(module, "Replay")
      .def(py::init<std::vector<Replay::Step>, std::vector<Outside>, std::vector<Outside>, py::object>())
      .def("run", &Replay::run);
}

}  // namespace
}  // namespace hrx

PYBIND11_MODULE(_native, module) {
  hrx::watch_the_process();
  hrx::bind_operands(module);
  hrx::bind_drivers(module);
  hrx::bind_plans(module);
  hrx::bind_replay(module);
  module.def("attention_split_limit", [](std::array<int, 8> rule, hrx::u32 keys, hrx::u32 rows,
                                         hrx::u32 groups) {
    return hrx::attention::split_limit(std::bit_cast<hrx::attention::SplitRule>(rule), keys, rows, groups);
  });
  module.def("attention_keys_in_each_split", hrx::attention::keys_in_each_split);
  module.def("attention_is_thin", hrx::attention::is_thin);
  module.def("attention_row_tiles", hrx::attention::row_tiles);
  module.def("attention_row_splits", hrx::gradients::row_splits);
  module.def("attention_most_row_splits", hrx::gradients::most_row_splits);
  module.def("attention_divide",
             [](hrx::u32 n, int inverse, int shift) { return hrx::attention::divide(n, {inverse, shift}); });
  module.attr("SCHEDULE_COLUMNS") = static_cast<int>(hrx::attention::kScheduleColumns);
  module.attr("MERGE_STACKS") = hrx::attention::kMergeStacks;
}
