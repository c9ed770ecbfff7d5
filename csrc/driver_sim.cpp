#include <cstdlib>
#include <cstring>

#include "driver.h"
#include "library.h"
#include "sim/wave.h"

namespace hrx {
namespace {

class Simulator : public Driver {
 public:
  std::string architecture() const override { return "simulator"; }
  // A gfx1100's, so that it runs the plans of a real card.
  DeviceFacts facts() const override { return {48, 6 << 20}; }
  std::pair<int, int> runtime_version() const override { return {}; }

  Kernel load(const std::string& image_path, const std::string& name, int threads, int, bool) override {
    const Library image({image_path}, "Reinstall hrx_runtime.");
    launch_ = image["hrx_sim_launch"];
    return {name, image.address("hrx_" + name), threads};
  }

  void launch(const Kernel& kernel, int groups, std::span<const std::byte> params, void*) override {
    const auto* simulated = static_cast<const sim::Kernel*>(kernel.function);
    const char* fault = simulated->params_bytes != params.size()
                            ? "it was given another kernel's arguments"
                            : launch_(simulated, groups, params.data(), simulator_is_strict());
    if (fault) throw std::runtime_error("the simulator stopped " + kernel.name + ": " + fault);
  }

 private:
  decltype(&hrx_sim_launch) launch_ = nullptr;
};

}  // namespace

std::shared_ptr<Driver> open_simulator() { return std::make_shared<Simulator>(); }

bool switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value && *value && std::strcmp(value, "0") != 0;
}

}  // namespace hrx
