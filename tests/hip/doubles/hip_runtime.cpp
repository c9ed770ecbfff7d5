// A HIP runtime that records its calls, and runs each launch on the wave simulator. It has two devices.
// The variables HIP_DOUBLE_<NAME> steer it:
//   LOG, SIMULATOR  the file that it records in, and the path of the simulator
//   ARCHITECTURE    what its devices call themselves
//   VERSION         as hipRuntimeGetVersion gives it
//   CAPTURING       if set, every stream is being captured
//   FAIL            "<function> <status>": that function returns that status
//   FAULT           "skip <kernel>", "abort <kernel>" or "hang <kernel>": what launching that kernel does;
//                   "busy <kernel>" skips it after a launch on another stream, and "graph <kernel>" in a
//                   graph
#include <cinttypes>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "library.h"
#include "sim/wave.h"

namespace {

// HIP's numbers.
constexpr int kInvalidValue = 1, kInvalidConfiguration = 9, kInvalidDevice = 101, kLaunchFailure = 719;
constexpr int kPropertiesBytes = 1472, kProcessorsOffsetBytes = 388, kL2OffsetBytes = 616,
              kArchitectureOffsetBytes = 1160;

struct Function {
  const char* name;
  const hrx::sim::Kernel* kernel;
  int device;
};

struct NodeParams {
  unsigned block[3];
  void** extra;
  const Function* function;
  unsigned grid[3];
  void** arguments;
  unsigned shared_bytes;
};

struct Node {
  const Function* function;
  unsigned groups;
  std::vector<char> params;
};
using Graph = std::vector<Node>;

void* last_stream = nullptr;
int current_device = 0, last_error = 0;

// What follows `word` in a variable, or null.
const char* after(const char* variable, const char* word) {
  const char* value = std::getenv(variable);
  const std::size_t length = std::strlen(word);
  return value && !std::strncmp(value, word, length) && value[length] == ' ' ? value + length + 1 : nullptr;
}

bool has_fault(const char* fault, const Function& function) {
  const char* kernel = after("HIP_DOUBLE_FAULT", fault);
  return kernel && !std::strcmp(kernel, function.name);
}

// Records a call, and returns `status` unless the function is to fail.
[[gnu::format(printf, 3, 4)]] int answer(const char* function, int status, const char* format, ...) {
  static std::FILE* log = std::fopen(std::getenv("HIP_DOUBLE_LOG"), "a");
  std::fprintf(log, "%s ", function);
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(log, format, arguments);
  va_end(arguments);
  std::fputc('\n', log);
  std::fflush(log);
  if (const char* failure = after("HIP_DOUBLE_FAIL", function)) status = std::atoi(failure);
  return status ? last_error = status : 0;
}

void* simulated(const char* symbol) {
  static const hrx::Library simulator({std::getenv("HIP_DOUBLE_SIMULATOR")}, "");
  return simulator.address(symbol);
}

// Adler-32 of an ELF file, which ends with its section headers.
unsigned checksum(const unsigned char* image) {
  constexpr unsigned kModulus = 65521, kHeaderBytes = 64;
  std::uint64_t headers_offset;
  std::uint16_t headers;
  std::memcpy(&headers_offset, image + 0x28, sizeof headers_offset);
  std::memcpy(&headers, image + 0x3c, sizeof headers);
  unsigned low = 1, high = 0;
  for (std::size_t i = 0; i < headers_offset + headers * kHeaderBytes; ++i) {
    low = (low + image[i]) % kModulus;
    high = (high + low) % kModulus;
  }
  return high << 16 | low;
}

std::uintptr_t number(void* stream) { return reinterpret_cast<std::uintptr_t>(stream); }

int simulate(const Function& function, unsigned groups, const void* params) {
  const auto launch = reinterpret_cast<decltype(&hrx_sim_launch)>(simulated("hrx_sim_launch"));
  return launch(function.kernel, groups, params, true) ? kLaunchFailure : 0;
}

}  // namespace

HRX_EXPORT const char* hipGetErrorString(int) { return "the double's error"; }

HRX_EXPORT int hipGetLastError() {
  const int error = last_error;
  last_error = 0;
  return error;
}

HRX_EXPORT int hipGetDevicePropertiesR0600(char* properties, int device) {
  std::memset(properties, 'x', kPropertiesBytes);
  const int processors = 20, l2_bytes = 2 << 20;
  std::memcpy(properties + kProcessorsOffsetBytes, &processors, sizeof processors);
  std::memcpy(properties + kL2OffsetBytes, &l2_bytes, sizeof l2_bytes);
  std::strcpy(properties + kArchitectureOffsetBytes, std::getenv("HIP_DOUBLE_ARCHITECTURE"));
  return answer(__func__, device > 1 ? kInvalidDevice : 0, "%d", device);
}

HRX_EXPORT int hipRuntimeGetVersion(int* version) {
  *version = std::atoi(std::getenv("HIP_DOUBLE_VERSION"));
  return 0;
}

HRX_EXPORT int hipGetDevice(int* device) {
  *device = current_device;
  return 0;
}

HRX_EXPORT int hipSetDevice(int device) {
  const int status = answer(__func__, device > 1 ? kInvalidDevice : 0, "%d", device);
  if (!status) current_device = device;
  return status;
}

HRX_EXPORT int hipModuleLoadData(int** module, const unsigned char* image) {
  *module = new int(current_device);
  return answer(__func__, 0, "%u", checksum(image));
}

HRX_EXPORT int hipModuleGetFunction(Function** function, const int* module, const char* name) {
  *function = new Function{strdup(name), static_cast<hrx::sim::Kernel*>(simulated(name)), *module};
  return answer(__func__, 0, "%s", name);
}

HRX_EXPORT int hipModuleLaunchKernel(const Function* function, unsigned groups, unsigned groups_y,
                                     unsigned groups_z, unsigned threads, unsigned threads_y,
                                     unsigned threads_z, unsigned shared_bytes, void* stream,
                                     void** arguments, void** extra) {
  int status = 0;
  if (!groups || groups > INT32_MAX || !arguments || extra) status = kInvalidValue;
  if (std::uint64_t{groups} * threads > UINT32_MAX) status = kInvalidConfiguration;
  if (function->device != current_device) status = kInvalidDevice;
  status =
      answer(__func__, status, "%s grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%" PRIxPTR, function->name,
             groups, groups_y, groups_z, threads, threads_y, threads_z, shared_bytes, number(stream));
  const bool busy = std::exchange(last_stream, stream) != stream;
  if (status || has_fault("skip", *function) || (busy && has_fault("busy", *function))) return status;
  if (has_fault("abort", *function)) {
    std::fprintf(stderr, "Memory access fault, recorded in %s\n", std::getenv("HIP_DOUBLE_LOG"));
    std::abort();
  }
  if (has_fault("hang", *function)) std::this_thread::sleep_for(std::chrono::hours(1));
  return simulate(*function, groups, arguments[0]);
}

HRX_EXPORT int hipStreamIsCapturing(void*, int* status) {
  *status = std::getenv("HIP_DOUBLE_CAPTURING") != nullptr;
  return answer(__func__, 0, "%d", *status);
}

HRX_EXPORT int hipGraphCreate(Graph** graph, unsigned) {
  const int status = answer(__func__, 0, "%d", current_device);
  if (!status) *graph = new Graph;
  return status;
}

// A node is known by its number, from 1, and must depend on the one before it.
HRX_EXPORT int hipGraphAddKernelNode(std::size_t* node, Graph* graph, const std::size_t* needs,
                                     std::size_t count, const NodeParams* params) {
  const bool chained = graph->empty() ? count == 0 : count == 1 && needs[0] == graph->size();
  const auto* bytes = static_cast<const char*>(params->arguments[0]);
  graph->push_back(
      {params->function, params->grid[0], {bytes, bytes + params->function->kernel->params_bytes}});
  *node = graph->size();
  return answer(__func__, chained && !params->extra ? 0 : kInvalidValue,
                "%s grid=%u,%u,%u block=%u,%u,%u shared=%u", params->function->name, params->grid[0],
                params->grid[1], params->grid[2], params->block[0], params->block[1], params->block[2],
                params->shared_bytes);
}

HRX_EXPORT int hipGraphInstantiateWithFlags(Graph** executable, const Graph* graph, unsigned long long) {
  const int status = answer(__func__, 0, "%zu", graph->size());
  if (!status) *executable = new Graph(*graph);
  return status;
}

HRX_EXPORT int hipGraphLaunch(const Graph* executable, void* stream) {
  int status = answer(__func__, 0, "stream=%" PRIxPTR, number(stream));
  for (const Node& node : *executable) {
    if (!status && !has_fault("graph", *node.function))
      status = simulate(*node.function, node.groups, node.params.data());
  }
  return status;
}

HRX_EXPORT int hipGraphDestroy(const Graph* graph) {
  const int status = answer(__func__, 0, "%zu", graph->size());
  delete graph;
  return status;
}

HRX_EXPORT int hipGraphExecDestroy(const Graph* executable) {
  const int status = answer(__func__, 0, "%zu", executable->size());
  delete executable;
  return status;
}
