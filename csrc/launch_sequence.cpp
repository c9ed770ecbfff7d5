#include "launch_sequence.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace hrx {

// Making a batch costs as much as several runs.
constexpr int kRunsBeforeBatching = 8;

LaunchSequence::LaunchSequence(std::shared_ptr<Driver> driver, py::object current_stream,
                               std::vector<Launch> launches)
    : driver_(std::move(driver)), current_stream_(std::move(current_stream)), launches_(std::move(launches)) {
  const bool worth_batching = launches_.size() > 1 && std::ranges::all_of(launches_, &Launch::is_native) &&
                              !switched_on("HRX_NO_BATCHING");
  batching_ = worth_batching ? dynamic_cast<BatchingDriver*>(driver_.get()) : nullptr;
}

void LaunchSequence::run(const std::vector<Operand>& slots) {
  void* stream = on_host() ? nullptr : reinterpret_cast<void*>(call_python(current_stream_).cast<u64>());
  if (batching_ && batching_->takes_batches(stream) && settled(stream, slots)) {
    if (!batch_) batch_ = batching_->batch(batched_);
    return batch_->run(stream);
  }
  for (const Launch& launch : launches_) {
    std::optional<py::gil_scoped_release> unlocked;
    if (on_host() && launch.is_native()) unlocked.emplace();
    launch.run(*driver_, slots, stream);
  }
}

// Whether the launches have repeated often enough: on one stream, since a batch waits for its own last run
// and would tie a second stream to the first; and with the same arguments, if a batch cannot be given new
// ones.
bool LaunchSequence::settled(void* stream, const std::vector<Operand>& slots) {
  if (std::exchange(last_stream_, stream) != stream) start_over();
  if (repeats_ == kRunsBeforeBatching || !batching_->updates_batches()) follow_arguments(slots);
  if (repeats_ == kRunsBeforeBatching) return true;
  ++repeats_;
  return false;
}

void LaunchSequence::follow_arguments(const std::vector<Operand>& slots) {
  batched_.resize(launches_.size());
  for (std::size_t i = 0; i < launches_.size(); ++i) {
    launches_[i].pack(slots, repacked_);
    if (repacked_.params == batched_[i].params) continue;
    if (!batching_->updates_batches()) start_over();
    if (batch_) batch_->update(i, repacked_);
    batched_[i] = repacked_;
  }
}

void LaunchSequence::start_over() {
  repeats_ = 0;
  batch_.reset();
}

}  // namespace hrx
