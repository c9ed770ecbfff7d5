#include "batch.h"
#include "library.h"

namespace hrx {
namespace {

#ifdef _WIN32
constexpr char kDriverLibrary[] = "nvcuda.dll";
#else
constexpr char kDriverLibrary[] = "libcuda.so.1";
#endif

// From cuda.h.
constexpr int kMultiprocessorCount = 16, kL2CacheSize = 38, kComputeCapabilityMajor = 75,
              kComputeCapabilityMinor = 76;
constexpr int kPtxVersion = 5, kMaxDynamicSharedBytes = 8;
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kNonBlockingStream = 1, kRelaxedCapture = 2;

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

struct KernelNodeParams {
  void* function;
  int grid[3], block[3];
  int dynamic_shared_bytes;
  void **arguments, **extra;
};

struct CudaApi {
  Library library{{kDriverLibrary}, "Install the NVIDIA driver."};
  int (*init)(unsigned) = library["cuInit"];
  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*version)(int*) = library["cuDriverGetVersion"];
  int (*get_device)(int*, int) = library["cuDeviceGet"];
  int (*device_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*retain_primary_context)(void**, int) = library["cuDevicePrimaryCtxRetain"];
  int (*current_context)(void**) = library["cuCtxGetCurrent"];
  int (*set_context)(void*) = library["cuCtxSetCurrent"];
  int (*load_module)(void**, const void*) = library["cuModuleLoadData"];
  int (*get_function)(void**, void*, const char*) = library["cuModuleGetFunction"];
  int (*set_function_attribute)(void*, int, int) = library["cuFuncSetAttribute"];
  int (*function_attribute)(int*, int, void*) = library["cuFuncGetAttribute"];
  int (*launch)(const LaunchConfig*, void*, void**, void**) = library["cuLaunchKernelEx"];
  int (*create_stream)(void**, unsigned) = library["cuStreamCreate"];
  int (*destroy_stream)(void*) = library["cuStreamDestroy_v2"];
  int (*is_capturing)(void*, int*) = library["cuStreamIsCapturing"];
  int (*exchange_capture_mode)(int*) = library["cuThreadExchangeStreamCaptureMode"];
  int (*begin_capture)(void*, int) = library["cuStreamBeginCapture_v2"];
  int (*capture_info)(void*, int*, void*, void**, void* const**,
                      std::size_t*) = library["cuStreamGetCaptureInfo_v2"];
  int (*end_capture)(void*, void**) = library["cuStreamEndCapture"];
  int (*instantiate)(void**, void*, unsigned long long) = library["cuGraphInstantiateWithFlags"];
  int (*update_node)(void*, void*, const KernelNodeParams*) = library["cuGraphExecKernelNodeSetParams"];
  int (*launch_graph)(void*, void*) = library["cuGraphLaunch"];
  int (*destroy_executable)(void*) = library["cuGraphExecDestroy"];
  int (*destroy_graph)(void*) = library["cuGraphDestroy"];
};

class Cuda : public BatchingDriver {
 public:
  explicit Cuda(int device_index) {
    const std::string subject = "GPU " + std::to_string(device_index);
    check(api_.init(0), "start for", subject);
    check(api_.get_device(&device_, device_index), "find", subject);
    check(api_.retain_primary_context(&context_, device_), "open", subject);
  }

  std::string architecture() const override {
    return "sm_" +
           std::to_string(attribute(kComputeCapabilityMajor) * 10 + attribute(kComputeCapabilityMinor));
  }

  DeviceFacts facts() const override { return {attribute(kMultiprocessorCount), attribute(kL2CacheSize)}; }

  std::pair<int, int> runtime_version() const override {
    int version;
    check(api_.version(&version), "read", "its version");
    return {version / 1000, version % 1000 / 10};
  }

  Kernel load(const std::string& image_path, const std::string& name, int threads, int dynamic_shared_bytes,
              bool overlaps_previous) override {
    const OnDevice scope(*this);
    void *module, *function;
    check(api_.load_module(&module, read_image(image_path)), "load", image_path);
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

  bool takes_batches(void* stream) override {
    const OnDevice scope(*this);
    int capturing;
    check(api_.is_capturing(stream, &capturing), "describe", "the stream");
    return !capturing;
  }

  bool updates_batches() const override { return true; }

  std::unique_ptr<Batch> batch(std::span<const PackedLaunch> launches) override {
    auto graph = std::make_unique<Graph>(*this);
    graph->capture(launches);
    return graph;
  }

 private:
  // Captured from ordinary launches, so that it keeps their attributes.
  class Graph : public Batch {
   public:
    explicit Graph(Cuda& cuda) : cuda_(cuda), api_(cuda.api_) {}

    // The garbage collector may get here while the caller is capturing a graph of their own.
    ~Graph() override {
      int mode = kRelaxedCapture;
      api_.exchange_capture_mode(&mode);
      if (executable_) api_.destroy_executable(executable_);
      if (graph_) api_.destroy_graph(graph_);
      api_.exchange_capture_mode(&mode);
    }

    void capture(std::span<const PackedLaunch> launches) {
      const OnDevice scope(cuda_);
      void* stream;
      cuda_.check(api_.create_stream(&stream, kNonBlockingStream), "create", "a stream");
      const std::unique_ptr<void, int (*)(void*)> owned(stream, api_.destroy_stream);
      cuda_.check(api_.begin_capture(stream, kRelaxedCapture), "capture", "a graph");
      for (const PackedLaunch& launch : launches) {
        cuda_.launch(*launch.kernel, launch.groups, launch.params, stream);
        int status;
        void* const* last_nodes;
        std::size_t count;
        cuda_.check(api_.capture_info(stream, &status, nullptr, nullptr, &last_nodes, &count), "capture",
                    launch.kernel->name);
        nodes_.push_back(last_nodes[0]);
      }
      cuda_.check(api_.end_capture(stream, &graph_), "capture", "a graph");
      cuda_.check(api_.instantiate(&executable_, graph_, 0), "instantiate", "a graph");
    }

    void update(std::size_t index, const PackedLaunch& launch) override {
      const OnDevice scope(cuda_);
      const Kernel& kernel = *launch.kernel;
      void* arguments[] = {const_cast<std::byte*>(launch.params.data())};
      const KernelNodeParams node = {kernel.function,
                                     {launch.groups, 1, 1},
                                     {kernel.threads, 1, 1},
                                     kernel.dynamic_shared_bytes,
                                     arguments,
                                     nullptr};
      cuda_.check(api_.update_node(executable_, nodes_[index], &node), "update", kernel.name);
    }

    void run(void* stream) override {
      const OnDevice scope(cuda_);
      cuda_.check(api_.launch_graph(executable_, stream), "launch", "a graph");
    }

   private:
    Cuda& cuda_;
    const CudaApi& api_;
    void *graph_ = nullptr, *executable_ = nullptr;
    std::vector<void*> nodes_;
  };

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

  int attribute(int which) const {
    int value;
    check(api_.device_attribute(&value, which, device_), "describe", "the GPU");
    return value;
  }

  void check(int status, const char* verb, std::string_view subject) const {
    if (status == 0) return;
    const char* text = nullptr;
    api_.error_string(status, &text);
    throw std::runtime_error(std::string("CUDA could not ") + verb + " " + std::string(subject) + ": " +
                             (text ? text : "unknown error") + " (" + std::to_string(status) + ")");
  }

  CudaApi api_;
  int device_;
  void* context_;
};

}  // namespace

std::shared_ptr<Driver> open_cuda(int device_index) { return std::make_shared<Cuda>(device_index); }

}  // namespace hrx
