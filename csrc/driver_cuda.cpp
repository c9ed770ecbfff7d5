#include "driver.h"
#include "library.h"

namespace hrx {
namespace {

// From cuda.h.
constexpr int kComputeCapabilityMajor = 75, kComputeCapabilityMinor = 76;
constexpr int kPtxVersion = 5, kMaxDynamicSharedBytes = 8;
constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  int grid[3], block[3];
  int dynamic_shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct CudaApi {
  Library library{"libcuda.so.1", "Install the NVIDIA driver."};
  int (*init)(unsigned) = library["cuInit"];
  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*get_device)(int*, int) = library["cuDeviceGet"];
  int (*device_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*retain_primary_context)(void**, int) = library["cuDevicePrimaryCtxRetain"];
  int (*current_context)(void**) = library["cuCtxGetCurrent"];
  int (*set_context)(void*) = library["cuCtxSetCurrent"];
  int (*load_module)(void**, const char*) = library["cuModuleLoad"];
  int (*get_function)(void**, void*, const char*) = library["cuModuleGetFunction"];
  int (*set_function_attribute)(void*, int, int) = library["cuFuncSetAttribute"];
  int (*function_attribute)(int*, int, void*) = library["cuFuncGetAttribute"];
  int (*launch)(const LaunchConfig*, void*, void**, void**) = library["cuLaunchKernelEx"];
};

class Cuda : public Driver {
 public:
  explicit Cuda(int device_index) {
    const std::string subject = "GPU " + std::to_string(device_index);
    check(api_.init(0), "start for", subject);
    check(api_.get_device(&device_, device_index), "find", subject);
    check(api_.retain_primary_context(&context_, device_), "open", subject);
  }

  std::string architecture() const override {
    int major, minor;
    check(api_.device_attribute(&major, kComputeCapabilityMajor, device_), "describe", "the GPU");
    check(api_.device_attribute(&minor, kComputeCapabilityMinor, device_), "describe", "the GPU");
    return "sm_" + std::to_string(major * 10 + minor);
  }

  Kernel load(const std::string& image_path, const std::string& name, int threads, int dynamic_shared_bytes,
              bool overlaps_previous) override {
    const OnDevice scope(*this);
    void *module, *function;
    check(api_.load_module(&module, image_path.c_str()), "load", image_path);
    check(api_.get_function(&function, module, ("hrx_" + name).c_str()), "find", name);
    check(api_.set_function_attribute(function, kMaxDynamicSharedBytes, dynamic_shared_bytes),
          "reserve shared memory for", name);
    // Code built for an earlier GPU does not wait, even when it runs on a later one.
    int built_for;
    check(api_.function_attribute(&built_for, kPtxVersion, function), "describe", name);
    return {name, function, threads, dynamic_shared_bytes, overlaps_previous && built_for >= 90};
  }

  void launch(const Kernel& kernel, int groups, std::span<const std::byte> params, void* stream) override {
    const OnDevice scope(*this);
    void* arguments[] = {const_cast<std::byte*>(params.data())};
    static constexpr LaunchAttribute kOverlap = {kProgrammaticStreamSerialization, {1}};
    const LaunchConfig config = {{groups, 1, 1}, {kernel.threads, 1, 1},  kernel.dynamic_shared_bytes, stream,
                                 &kOverlap,      kernel.overlaps_previous};
    check(api_.launch(&config, kernel.function, arguments, nullptr), "launch", kernel.name);
  }

 private:
  // The arrays' device need not be the thread's current one, which is left as it was found.
  class OnDevice {
   public:
    explicit OnDevice(const Cuda& cuda) : cuda_(cuda) {
      cuda.check(cuda.api_.current_context(&previous_), "read", "the current context");
      if (previous_ != cuda.context_) cuda.check(cuda.api_.set_context(cuda.context_), "select", "the GPU");
    }
    ~OnDevice() {
      if (previous_ != cuda_.context_) cuda_.api_.set_context(previous_);
    }

   private:
    const Cuda& cuda_;
    void* previous_;
  };

  void check(int status, const char* verb, const std::string& subject) const {
    if (status == 0) return;
    const char* text = nullptr;
    api_.error_string(status, &text);
    throw std::runtime_error(std::string("CUDA could not ") + verb + " " + subject + ": " +
                             (text ? text : "unknown error") + " (" + std::to_string(status) + ")");
  }

  CudaApi api_;
  int device_;
  void* context_;
};

}  // namespace

std::shared_ptr<Driver> open_cuda(int device_index) { return std::make_shared<Cuda>(device_index); }

}  // namespace hrx
