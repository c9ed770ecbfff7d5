// Launches that follow each other on one device. Once they repeat, a driver that can takes them as one batch.
#pragma once

#include "launch.h"

namespace hrx {

class LaunchSequence {
 public:
  // `current_stream` is None on the host.
  LaunchSequence(std::shared_ptr<Driver> driver, py::object current_stream, std::vector<Launch> launches);

  bool on_host() const { return current_stream_.is_none(); }
  void run(const std::vector<Operand>& slots);

 private:
  bool settled(void* stream, const std::vector<Operand>& slots);
  void follow_arguments(const std::vector<Operand>& slots);
  void start_over();

  std::shared_ptr<Driver> driver_;
  py::object current_stream_;
  std::vector<Launch> launches_;
  BatchingDriver* batching_;  // null if the launches always go one by one
  void* last_stream_ = nullptr;
  int repeats_ = 0;
  std::unique_ptr<Batch> batch_;
  std::vector<PackedLaunch> batched_;
  PackedLaunch repacked_;
};

}  // namespace hrx
