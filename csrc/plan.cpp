#include "plan.h"

#include <algorithm>
#include <cstring>

namespace hrx {

void AliasRule::check(const std::vector<Operand>& arguments) const {
  for (const int writer : written) {
    const Operand& target = arguments[writer];
    for (int other = 0; other < std::ssize(names); ++other) {
      const Operand& operand = arguments[other];
      if (!operand.present() || operand.device != target.device) continue;
      const Overlap overlap = other == writer ? find_self_overlap(target) : find_overlap(target, operand);
      if (overlap == Overlap::none) continue;
      const bool may_be_same = std::ranges::count(in_place, std::pair(writer, other)) > 0;
      if (may_be_same && target.same_as(operand)) continue;
      throw AliasError(
          names[writer] + " is written and " +
          (overlap == Overlap::some ? "shares memory with " : "cannot be shown to be apart from ") +
          (other == writer ? "itself" : names[other] + " (" + placement(operand) + ")") + "; " +
          names[writer] + " has " + placement(target) + ". Give it memory of its own" +
          (may_be_same ? ", or exactly the same view to update in place." : "."));
    }
  }
}

py::object Plan::run(const py::tuple& arguments, std::vector<Operand> slots) {
  aliases.check(slots);
  for (const py::object& hook : hooks) call_python(hook, arguments, slots);
  if (!costly_hooks.empty() && switched_on("HRX_CHECK")) {
    for (const py::object& hook : costly_hooks) call_python(hook, arguments, slots);
  }

  const bool poison = launches.on_host() && simulator_is_strict();
  py::object workspace;
  char* workspace_data = nullptr;
  if (!allocate_workspace.is_none()) {
    workspace = call_python(allocate_workspace);
    workspace_data = address_of(workspace);
    if (poison) std::memset(workspace_data, 0xff, workspace_bytes);
  }
  const i64 tokens = token_axis ? slots[0].shape[*token_axis] : 0;
  for (const Buffer& buffer : buffers) {
    Operand& slot = slots.emplace_back(buffer.layout);
    if (buffer.token_axis) slot.resize(*buffer.token_axis, tokens);
    if (buffer.allocate.is_none()) {
      slot.data = workspace_data + buffer.workspace_offset_bytes;
    } else {
      slot.owner = call_python(buffer.token_axis ? call_python(buffer.allocate, tokens) : buffer.allocate);
      slot.data = address_of(slot.owner);
      if (poison && !slot.empty()) std::memset(slot.data, 0xff, slot.shape[0] * slot.stride_bytes[0]);
    }
  }

  launches.run(slots);

  const auto result = [&](int slot) -> py::object {
    if (slot < std::ssize(aliases.names)) return arguments[slot];
    return wrap_result.is_none() ? slots[slot].owner : call_python(wrap_result, slots[slot].owner, arguments);
  };
  if (results.size() == 1) return result(results[0]);
  py::tuple all(results.size());
  for (std::size_t i = 0; i < results.size(); ++i) all[i] = result(results[i]);
  return all;
}

}  // namespace hrx
