#include "batch.h"
#include "library.h"

namespace hrx {
namespace {

// hipDeviceProp_tR0600, the layout of ROCm 6 and later, of which three fields are needed.
struct alignas(8) DeviceProperties {
  char before_processors[388];
  int processors;  // WGPs, on RDNA
  char before_l2[224];
  int l2_bytes;
  char before_architecture[540];
  char architecture[256];
  char after[56];
};
static_assert(sizeof(DeviceProperties) == 1472);

// hipKernelNodeParams.
struct KernelNodeParams {
  int block[3];
  void** extra;
  void* function;
  int grid[3];
  void** arguments;
  int dynamic_shared_bytes;
};

// On AMD's emulator, a graph launched again before its last run has ended never finishes under 6.3.
constexpr std::pair kFirstWithGraphs = {6, 4};

struct HipApi {
  Library library;
  const char* (*error_string)(int) = library["hipGetErrorString"];
  int (*take_last_error)() = library["hipGetLastError"];
  int (*version)(int*) = library["hipRuntimeGetVersion"];
  int (*device_properties)(DeviceProperties*, int) = library["hipGetDevicePropertiesR0600"];
  int (*current_device)(int*) = library["hipGetDevice"];
  int (*set_device)(int) = library["hipSetDevice"];
  int (*load_module)(void**, const void*) = library["hipModuleLoadData"];
  int (*get_function)(void**, void*, const char*) = library["hipModuleGetFunction"];
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                void**) = library["hipModuleLaunchKernel"];
  int (*is_capturing)(void*, int*) = library["hipStreamIsCapturing"];
  int (*create_graph)(void**, unsigned) = library["hipGraphCreate"];
  int (*add_node)(void**, void*, void* const*, std::size_t,
                  const KernelNodeParams*) = library["hipGraphAddKernelNode"];
  int (*instantiate)(void**, void*, unsigned long long) = library["hipGraphInstantiateWithFlags"];
  int (*launch_graph)(void*, void*) = library["hipGraphLaunch"];
  int (*destroy_executable)(void*) = library["hipGraphExecDestroy"];
  int (*destroy_graph)(void*) = library["hipGraphDestroy"];
};

class Hip : public BatchingDriver {
 public:
  Hip(int device_index, const Library& runtime) : api_{runtime}, device_(device_index) {
    check(api_.device_properties(&properties_, device_), "open", "GPU " + std::to_string(device_));
    check(api_.version(&version_), "read", "its version");
  }

  std::string architecture() const override { return properties_.architecture; }
  DeviceFacts facts() const override { return {properties_.processors, properties_.l2_bytes}; }
  std::pair<int, int> runtime_version() const override {
    return {version_ / 10'000'000, version_ / 100'000 % 100};
  }

  Kernel load(const std::string& image_path, const std::string& name, int threads, int, bool) override {
    const OnDevice scope(*this);
    void *module, *function;
    check(api_.load_module(&module, read_image(image_path)), "load", image_path);
    check(api_.get_function(&function, module, ("hrx_" + name).c_str()), "find", name);
    return {name, function, threads};
  }

  void launch(const Kernel& kernel, int groups, std::span<const std::byte> params, void* stream) override {
    const OnDevice scope(*this);
    void* arguments[] = {const_cast<std::byte*>(params.data())};
    check(api_.launch(kernel.function, groups, 1, 1, kernel.threads, 1, 1, 0, stream, arguments, nullptr),
          "launch", kernel.name);
  }

  bool takes_batches(void* stream) override {
    if (runtime_version() < kFirstWithGraphs) return false;
    const OnDevice scope(*this);
    int capturing;
    // It fails for the default stream while another is being captured. A plain launch then says what it makes
    // of that.
    if (api_.is_capturing(stream, &capturing) == 0) return !capturing;
    api_.take_last_error();
    return false;
  }

  // Each update of a node takes device memory until the graph is destroyed (ROCm/rocm-systems#10713).
  bool updates_batches() const override { return false; }

  std::unique_ptr<Batch> batch(std::span<const PackedLaunch> launches) override {
    auto graph = std::make_unique<Graph>(*this);
    graph->chain(launches);
    return graph;
  }

 private:
  class Graph : public Batch {
   public:
    explicit Graph(const Hip& hip) : hip_(hip), api_(hip.api_) {}

    ~Graph() override {
      if (executable_) api_.destroy_executable(executable_);
      if (graph_) api_.destroy_graph(graph_);
    }

    void chain(std::span<const PackedLaunch> launches) {
      const OnDevice scope(hip_);
      hip_.check(api_.create_graph(&graph_, 0), "create", "a graph");
      void* last = nullptr;
      for (const PackedLaunch& launch : launches) {
        const Kernel& kernel = *launch.kernel;
        void* arguments[] = {const_cast<std::byte*>(launch.params.data())};
        const KernelNodeParams params = {{kernel.threads, 1, 1}, nullptr,   kernel.function,
                                         {launch.groups, 1, 1},  arguments, 0};
        void* const previous = last;
        hip_.check(api_.add_node(&last, graph_, previous ? &previous : nullptr, previous ? 1 : 0, &params),
                   "add to a graph", kernel.name);
      }
      hip_.check(api_.instantiate(&executable_, graph_, 0), "instantiate", "a graph");
    }

    void update(std::size_t, const PackedLaunch&) override {
      throw std::logic_error("a HIP graph is never updated");
    }

    void run(void* stream) override {
      const OnDevice scope(hip_);
      hip_.check(api_.launch_graph(executable_, stream), "launch", "a graph");
    }

   private:
    const Hip& hip_;
    const HipApi& api_;
    void *graph_ = nullptr, *executable_ = nullptr;
  };

  // The arrays' device need not be the thread's current one, which is left as it was found.
  class OnDevice {
   public:
    explicit OnDevice(const Hip& hip) : hip_(hip) {
      hip.check(hip.api_.current_device(&previous_), "read", "the current device");
      if (previous_ != hip.device_) hip.check(hip.api_.set_device(hip.device_), "select", "the GPU");
    }
    ~OnDevice() {
      if (previous_ != hip_.device_) hip_.api_.set_device(previous_);
    }

   private:
    const Hip& hip_;
    int previous_;
  };

  void check(int status, const char* verb, const std::string& subject) const {
    if (status == 0) return;
    api_.take_last_error();  // or torch would blame its own next launch for it
    throw std::runtime_error(std::string("HIP could not ") + verb + " " + subject + ": " +
                             api_.error_string(status) + " (" + std::to_string(status) + ").");
  }

  HipApi api_;
  int device_;
  int version_ = 0;
  DeviceProperties properties_ = {};
};

}  // namespace

std::shared_ptr<Driver> open_hip(int device_index, const Library& runtime) {
  return std::make_shared<Hip>(device_index, runtime);
}

}  // namespace hrx
