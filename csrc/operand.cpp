#include "operand.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <sstream>
#include <string_view>

#include "dlpack.h"

// An attribute through an interned name; building the name each time would double the cost.
#define HRX_NAME(name)                                        \
  [] {                                                        \
    static PyObject* text = PyUnicode_InternFromString(name); \
    return py::handle(text);                                  \
  }()

namespace hrx {
namespace {

constexpr std::string_view kDTypeNames[] = {"float16", "bfloat16", "float32", "float64",      "int32",
                                            "int64",   "bool",     "uint8",   "float8_e4m3fn"};
static_assert(std::size(kDTypeNames) == static_cast<int>(DType::other));

constexpr char kNotPlain[] = " is sparse, jagged or lazily negated; a plain strided tensor is wanted";

py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Remembers `compute(key)`. The dictionaries are never freed: they would outlive the interpreter.
template <class Compute>
long remembered(PyObject* known, py::handle key, const Compute& compute) {
  if (PyObject* value = PyDict_GetItem(known, key.ptr())) return PyLong_AsLong(value);
  const long value = compute();
  py::handle{known}[key] = value;
  return value;
}

void set_dtype(Operand& operand, py::handle dtype) {
  static PyObject* known = PyDict_New();
  const long code_and_size = remembered(known, dtype, [&] {
    const std::string name = py::str(dtype).attr("removeprefix")("torch.").cast<std::string>();
    return static_cast<long>(dtype_named(name)) + 256 * dtype.attr("itemsize").cast<long>();
  });
  operand.dtype = static_cast<DType>(code_and_size % 256);
  operand.element_bytes = code_and_size / 256;
  if (operand.dtype == DType::other) operand.other_dtype = py::str(dtype);
}

void set_axes(Operand& operand, py::handle shape, py::handle strides, int stride_unit_bytes,
              const std::string& name) {
  set_rank(operand, py::len(shape), name);
  for (int axis = 0; axis < operand.rank; ++axis) {
    operand.shape[axis] = py::handle(PyTuple_GetItem(shape.ptr(), axis)).cast<i64>();
    operand.stride_bytes[axis] =
        py::handle(PyTuple_GetItem(strides.ptr(), axis)).cast<i64>() * stride_unit_bytes;
  }
}

char* address_in(Framework framework, py::handle array) {
  switch (framework) {
    case Framework::torch:
      return reinterpret_cast<char*>(call_method(array, HRX_NAME("data_ptr")).cast<u64>());
    case Framework::cupy:
      return reinterpret_cast<char*>(array.attr(HRX_NAME("data")).attr(HRX_NAME("ptr")).cast<u64>());
    default:
      return static_cast<char*>(const_cast<void*>(py::reinterpret_borrow<py::array>(array).data()));
  }
}

void describe_numpy(Operand& operand, py::handle handle, const std::string& name) {
  const auto array = py::reinterpret_borrow<py::array>(handle);
  set_dtype(operand, array.dtype());
  set_rank(operand, array.ndim(), name);
  std::copy_n(array.shape(), operand.rank, operand.shape);
  std::copy_n(array.strides(), operand.rank, operand.stride_bytes);
  operand.writable = array.writeable();
  operand.data = address_in(Framework::numpy, array);
}

// For a torch without DLPack's C functions, and for the tensors that those refuse.
void read_torch_attributes(Operand& operand, py::handle torch, py::handle tensor, const std::string& name) {
  static const py::handle strided = torch.attr("strided");
  static const Platform gpu = torch.attr("version").attr("hip").is_none() ? Platform::cuda : Platform::rocm;
  if (tensor.attr(HRX_NAME("is_cuda")).ptr() == Py_True) {
    operand.device = {gpu, call_method(tensor, HRX_NAME("get_device")).cast<int>()};
  } else if (tensor.attr(HRX_NAME("is_cpu")).ptr() != Py_True) {
    throw py::value_error(name + " is on " + py::str(tensor.attr("device")).cast<std::string>() +
                          "; a CPU, ROCm or CUDA tensor is wanted");
  }
  if (tensor.attr(HRX_NAME("layout")).ptr() != strided.ptr()) throw py::value_error(name + kNotPlain);
  set_dtype(operand, tensor.attr(HRX_NAME("dtype")));
  set_axes(operand, tensor.attr(HRX_NAME("shape")), call_method(tensor, HRX_NAME("stride")),
           operand.element_bytes, name);
  operand.data = address_in(Framework::torch, tensor);
}

py::handle torch_module() {
  static const py::handle torch = py::module_::import("torch").release();
  return torch;
}

void locate_torch(Operand& operand, py::handle tensor, const std::string& name) {
  static const Exchange exchange(torch_module().attr("Tensor"));
  if (!exchange.describe(operand, tensor, name)) read_torch_attributes(operand, torch_module(), tensor, name);
}

void describe_torch(Operand& operand, py::handle tensor, const std::string& name) {
  locate_torch(operand, tensor, name);
  if (call_method(tensor, HRX_NAME("is_neg")).ptr() == Py_True) throw py::value_error(name + kNotPlain);
  if (!operand.data && !operand.empty())
    throw py::value_error(name + " has no memory; a real tensor is wanted");
  operand.needs_gradient = tensor.attr(HRX_NAME("requires_grad")).ptr() == Py_True &&
                           call_method(torch_module(), HRX_NAME("is_grad_enabled")).ptr() == Py_True;
}

void describe_cupy(Operand& operand, py::handle array, const std::string& name) {
  static const Platform gpu =
      py::module_::import("cupy").attr("cuda").attr("runtime").attr("is_hip").cast<bool>() ? Platform::rocm
                                                                                           : Platform::cuda;
  operand.device = {gpu, array.attr(HRX_NAME("data")).attr(HRX_NAME("device_id")).cast<int>()};
  set_dtype(operand, array.attr(HRX_NAME("dtype")));
  set_axes(operand, array.attr(HRX_NAME("shape")), array.attr(HRX_NAME("strides")), 1, name);
  operand.data = address_in(Framework::cupy, array);
}

}  // namespace

// Neither torch nor CuPy is imported here: an array of theirs means that they already are.
Framework framework_of(py::handle array) {
  static PyObject* known = PyDict_New();
  return static_cast<Framework>(remembered(known, py::type::handle_of(array), [&] {
    const auto is = [&](const char* module, const char* type) {
      PyObject* loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
      return loaded && py::hasattr(loaded, type) && py::isinstance(array, py::handle(loaded).attr(type));
    };
    return static_cast<long>(py::isinstance<py::array>(array)    ? Framework::numpy
                             : is("torch", "Tensor")             ? Framework::torch
                             : is("cupy", "ndarray")             ? Framework::cupy
                             : PyCapsule_CheckExact(array.ptr()) ? Framework::dlpack
                                                                 : Framework::absent);
  }));
}

Operand describe_with_gradient(py::handle array, const std::string& name) {
  Operand operand;
  operand.framework = framework_of(array);
  operand.owner = py::reinterpret_borrow<py::object>(array);
  switch (operand.framework) {
    case Framework::absent:
      break;
    case Framework::dlpack:
      describe_capsule(operand, array, name);
      break;
    case Framework::numpy:
      describe_numpy(operand, array, name);
      break;
    case Framework::torch:
      describe_torch(operand, array, name);
      break;
    case Framework::cupy:
      describe_cupy(operand, array, name);
      break;
  }
  return operand;
}

Operand describe(py::handle array, const std::string& name) {
  Operand operand = describe_with_gradient(array, name);
  if (operand.needs_gradient) {
    throw py::value_error(name +
                          " requires a gradient, and graphs are for inference only; "
                          "use torch.no_grad() or detach it");
  }
  return operand;
}

Operand locate(py::handle array) {
  static constexpr char kName[] = "an array";
  Operand operand;
  const Framework framework = framework_of(array);
  if (framework != Framework::numpy && framework != Framework::torch) return operand;
  operand.framework = framework;
  operand.owner = py::reinterpret_borrow<py::object>(array);
  (framework == Framework::numpy ? describe_numpy : locate_torch)(operand, array, kName);
  return operand;
}

bool stands(const Operand& was) {
  if (was.framework != Framework::numpy && was.framework != Framework::torch) return true;
  const Operand now = locate(was.owner);
  return now.dtype == was.dtype && now.device == was.device && now.same_as(was);
}

char* address_of(py::handle array) { return address_in(framework_of(array), array); }

std::string placement(const Operand& operand) {
  std::ostringstream text;
  const auto list = [&](const std::int64_t* values) {
    for (int axis = 0; axis < operand.rank; ++axis) text << (axis ? ", " : "") << values[axis];
  };
  text << "address " << static_cast<void*>(operand.data) << ", shape (";
  list(operand.shape);
  text << "), byte strides (";
  list(operand.stride_bytes);
  text << ")";
  return text.str();
}

py::object dtype_name(const Operand& operand) {
  if (operand.dtype == DType::other) return operand.other_dtype;
  return py::str(std::string(kDTypeNames[static_cast<int>(operand.dtype)]));
}

DType dtype_named(std::string_view name) {
  return static_cast<DType>(std::ranges::find(kDTypeNames, name) - kDTypeNames);
}

void set_rank(Operand& operand, std::size_t rank, const std::string& name) {
  if (rank > kMaxRank) {
    throw py::value_error(name + " has " + std::to_string(rank) + " axes; at most " +
                          std::to_string(kMaxRank) + " are wanted");
  }
  operand.rank = static_cast<int>(rank);
}

}  // namespace hrx
