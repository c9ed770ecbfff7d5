// Launches that a driver takes as one. Each launch costs the host microseconds; a whole batch costs about
// one.
#pragma once

#include <vector>

#include "driver.h"

namespace hrx {

struct PackedLaunch {
  const Kernel* kernel;
  int groups;
  std::vector<std::byte> params;
};

class Batch {
 public:
  virtual ~Batch() = default;

  // Only where the driver `updates_batches`. For the runs from now on; those that are under way keep their
  // arguments.
  virtual void update(std::size_t index, const PackedLaunch& launch) = 0;
  virtual void run(void* stream) = 0;
};

class BatchingDriver : public Driver {
 public:
  // A stream that is being captured takes plain launches only.
  virtual bool takes_batches(void* stream) = 0;
  virtual bool updates_batches() const = 0;
  virtual std::unique_ptr<Batch> batch(std::span<const PackedLaunch> launches) = 0;
};

}  // namespace hrx
