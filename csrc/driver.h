// Loads kernel images and launches them. Vendor libraries are opened at run time, so one wheel imports
// anywhere.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "library.h"

namespace hrx {

// The numbers are DLPack's.
enum class Platform : int { cpu = 1, cuda = 2, rocm = 10 };

struct Device {
  Platform platform = Platform::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

struct Kernel {
  std::string name;
  void* function;
  int threads;
  int dynamic_shared_bytes = 0;
  bool overlaps_previous = false;  // it waits for the kernel before it by itself
};

// What a plan may depend on, besides the architecture.
struct DeviceFacts {
  int compute_units;  // NVIDIA's SMs, or RDNA's workgroup processors (WGPs)
  int l2_bytes;
};

// One device. Failures throw std::runtime_error.
class Driver {
 public:
  virtual ~Driver() = default;

  // "gfx1100", "sm_90" or "simulator". HIP may add features, as in "gfx942:sramecc+:xnack-".
  virtual std::string architecture() const = 0;
  virtual DeviceFacts facts() const = 0;
  // Major and minor.
  virtual std::pair<int, int> runtime_version() const = 0;
  // The image stays loaded for the life of the process.
  virtual Kernel load(const std::string& image_path, const std::string& name, int threads,
                      int dynamic_shared_bytes, bool overlaps_previous) = 0;
  virtual void launch(const Kernel& kernel, int groups, std::span<const std::byte> params, void* stream) = 0;
};

std::shared_ptr<Driver> open_cuda(int device_index);
std::shared_ptr<Driver> open_hip(int device_index, const Library& runtime);
std::shared_ptr<Driver> open_simulator();

// Whether an environment variable is set to something other than 0.
bool switched_on(const char* variable);
inline bool simulator_is_strict() { return switched_on("HRX_SIM_STRICT"); }

}  // namespace hrx
