#include "replay.h"

#include <algorithm>
#include <utility>

#include "interception.h"

namespace hrx {
namespace {

constexpr u64 kAlignmentBytes = 16;

u64 misalignment(const Operand& operand) { return reinterpret_cast<u64>(operand.data) % kAlignmentBytes; }

std::string signature_text(const Operand& operand) {
  return py::str(dtype_name(operand)).cast<std::string>() + " on " +
         (operand.device == Device{} ? "the host" : "GPU " + std::to_string(operand.device.index)) + ", " +
         placement(operand);
}

// Every choice of the plan was made for this much of the recorded array.
void expect_signature(const Outside& input, const Operand& given) {
  const Operand& recorded = input.recorded;
  View moved = given;
  moved.data = recorded.data;
  const bool same_type = given.dtype == recorded.dtype &&
                         (given.dtype != DType::other || given.other_dtype.equal(recorded.other_dtype));
  if (!same_type || given.device != recorded.device || !moved.same_as(recorded) ||
      (!given.empty() && misalignment(given) != misalignment(recorded))) {
    throw py::value_error(input.name + " is " + signature_text(given) + "; the plan was made for " +
                          signature_text(recorded) +
                          ". The same type, device, shape, strides and address modulo 16 are wanted");
  }
  if (given.framework != recorded.framework) {
    throw py::type_error(input.name + " is an array of another library than the one that was recorded");
  }
  if (input.written && !given.writable) {
    throw py::value_error(input.name + " is read-only; a writable array is wanted");
  }
}

}  // namespace

Replay::Replay(std::vector<Step> steps, std::vector<Outside> inputs, std::vector<Outside> fixed,
               py::object adapt)
    : steps_(std::move(steps)),
      inputs_(std::move(inputs)),
      fixed_(std::move(fixed)),
      adapt_(std::move(adapt)) {
  for (const Outside& input : inputs_) addresses_.push_back(input.recorded.data);
}

void Replay::run(const py::dict& replacements) {
  if (Interception::interceptor())
    throw std::runtime_error("a plan cannot run while a graph is being recorded");
  const std::vector<Operand> arrays = describe_inputs(replacements);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i].data != inputs_[i].recorded.data) check_apart(arrays, i);
  }

  if (running_in_ == process_generation)
    throw std::runtime_error("this plan is already running, and it has one workspace");
  running_in_ = process_generation;
  const std::unique_ptr<int, void (*)(int*)> finish(&running_in_, [](int* running) { *running = 0; });
  move_inputs(arrays);
  const bool check_contents = switched_on("HRX_CHECK");
  for (const Step& step : steps_) {
    if (const auto* stage = std::get_if<std::shared_ptr<Stage>>(&step)) {
      (*stage)->launches.run((*stage)->slots);
    } else if (const auto* inspection = std::get_if<Inspection>(&step)) {
      inspect(*inspection, arrays);
    } else if (const auto& callback = std::get<Callback>(step); check_contents || !callback.costly) {
      call_python(callback.function, replacements);
    }
  }
}

// Only those that are replaced have an owner.
std::vector<Operand> Replay::describe_inputs(const py::dict& replacements) const {
  std::vector<Operand> arrays;
  arrays.reserve(inputs_.size());
  for (const Outside& input : inputs_) arrays.emplace_back(input.recorded).owner = {};
  for (const auto [key, array] : replacements) {
    const auto name = key.cast<std::string>();
    const auto input = std::ranges::find(inputs_, name, &Outside::name);
    if (input == inputs_.end()) {
      std::string known;
      for (const Outside& other : inputs_) known += (known.empty() ? "" : ", ") + other.name;
      throw py::type_error(name + " is not among the inputs that the graph was compiled with (" + known +
                           ")");
    }
    Operand& given = arrays[input - inputs_.begin()] = describe(array, name);
    if (!given.present()) given = call_python(adapt_, name, array).cast<Operand>();
    expect_signature(*input, given);
  }
  return arrays;
}

// The recorded inputs were apart from everything else, and the order of the steps counts on it.
void Replay::check_apart(const std::vector<Operand>& arrays, std::size_t moved) const {
  const auto check = [&](const Outside& other, const Operand& operand) {
    if (!(inputs_[moved].written || other.written) || !arrays[moved].overlaps(operand)) return;
    throw AliasError(inputs_[moved].name + " (" + placement(arrays[moved]) + ") shares memory with " +
                     other.name + " (" + placement(operand) + "), and " +
                     (other.written ? other.name : inputs_[moved].name) +
                     " is written. Give it memory of its own.");
  };
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (i != moved) check(inputs_[i], arrays[i]);
  }
  for (const Outside& other : fixed_) check(other, other.recorded);
}

void Replay::inspect(const Inspection& inspection, const std::vector<Operand>& arrays) const {
  for (const auto& [anchor, name, input] : inspection.items) {
    const bool replaced = input >= 0 && arrays[input].owner;
    if (replaced ? stands(arrays[input]) : !anchor.changed()) continue;
    const Operand& was = replaced ? arrays[input] : anchor.was();
    throw py::value_error(name + " has been moved, resized or reshaped since: it was " + signature_text(was) +
                          ", and is " + signature_text(locate(was.owner)) +
                          ". Record the graph again, or name the array among its inputs and pass it to run");
  }
}

void Replay::move_inputs(const std::vector<Operand>& arrays) {
  if (std::ranges::equal(arrays, addresses_, {}, &Operand::data)) return;
  for (const Step& step : steps_) {
    const auto* stage = std::get_if<std::shared_ptr<Stage>>(&step);
    if (!stage) continue;
    for (const auto& [slot, input] : (*stage)->moving) {
      (*stage)->slots[slot].data += arrays[input].data - addresses_[input];
    }
  }
  std::ranges::transform(arrays, addresses_.begin(), &Operand::data);
}

}  // namespace hrx
