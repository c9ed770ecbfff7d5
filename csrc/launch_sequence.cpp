#include "launch_sequence.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

namespace hrx {

// Making a batch costs as much as several runs.
constexpr int kRunsBeforeBatching = 8;

LaunchSequence::LaunchSequence(std::shared_ptr<Driver> driver, py::object current_stream,
                               std::vector<Launch> launches)
    : driver_(std::move(driver)), current_stream_(std::move(current_stream)), launches_(std::move(launches)) {
  const bool worth_batching = launches_.size() > 1 && std::ranges::all_of(launches_, &Launch::is_native);
  batching_ = worth_batching ? dynamic_cast<BatchingDriver*>(driver_.get()) : nullptr;
}

void LaunchSequence::run(const std::vector<Operand>& slots) {
  void* stream = on_host() ? nullptr : reinterpret_cast<void*>(call_python(current_stream_).cast<u64>());
  if (batching_ && !batching_->is_capturing(stream) && settled_on(stream)) {
    update_batch(slots);
    return batch_->run(stream);
  }
  for (const Launch& launch : launches_) {
    std::optional<py::gil_scoped_release> unlocked;
    if (on_host() && launch.is_native()) unlocked.emplace();
    launch.run(*driver_, slots, stream);
  }
}

// A batch waits for its own last run, so on a second stream it would tie that stream to the first.
bool LaunchSequence::settled_on(void* stream) {
  if (std::exchange(last_stream_, stream) != stream) {
    runs_on_stream_ = 0;
    batch_.reset();
  }
  if (runs_on_stream_ == kRunsBeforeBatching) return true;
  ++runs_on_stream_;
  return false;
}

void LaunchSequence::update_batch(const std::vector<Operand>& slots) {
  if (!batch_) {
    batched_.resize(launches_.size());
    for (std::size_t i = 0; i < launches_.size(); ++i) launches_[i].pack(slots, batched_[i]);
    batch_ = batching_->batch(batched_);
    return;
  }
  for (std::size_t i = 0; i < launches_.size(); ++i) {
    launches_[i].pack(slots, repacked_);
    if (std::memcmp(repacked_.params.data(), batched_[i].params.data(), repacked_.params.size()) == 0)
      continue;
    batch_->update(i, repacked_);
    batched_[i].params = repacked_.params;
  }
}

}  // namespace hrx
