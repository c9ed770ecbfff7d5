// Reads and writes elements of tensors whose type and strides are known only at run time.
#pragma once

#include "common/math.h"

namespace hrx {

// The address of an element, or of the first one under the leading indices that are given.
template <int Rank, class... Index>
HRX_DEVICE char* locate(const Tensor<Rank>& tensor, Index... index) {
  static_assert(sizeof...(Index) <= Rank);
  i64 offset_bytes = 0;
  int axis = 0;
  ((offset_bytes += index * tensor.stride_bytes[axis++]), ...);
  return tensor.data + offset_bytes;
}

// A power of two divides this if it divides the address of every row.
template <int Rank>
HRX_DEVICE u32 row_alignment(const Tensor<Rank>& tensor) {
  u32 bits = static_cast<u32>(reinterpret_cast<u64>(tensor.data));
  HRX_UNROLL
  for (int axis = 0; axis < Rank - 1; ++axis) bits |= static_cast<u32>(tensor.stride_bytes[axis]);
  return bits;
}

template <class T>
HRX_DEVICE T& at(char* address) {
  return *reinterpret_cast<T*>(address);
}
template <class T>
HRX_DEVICE T at(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

HRX_DEVICE float widen(u16 bits, DType dtype) {
  return dtype == DType::float16 ? float16_to_float(bits) : bit_cast<float>(u32{bits} << 16);
}
HRX_DEVICE u16 narrow(float x, DType dtype) {
  return dtype == DType::float16 ? float_to_float16(x) : float_to_bfloat16(x);
}

// A finite number stays finite: only -inf may hide a key or switch a sink off.
HRX_DEVICE float narrow_double(double x) {
  const bool finite = (bit_cast<u64>(x) >> 52 & 0x7ff) != 0x7ff;
  return finite ? clamp(static_cast<float>(x), -kFloatMax, kFloatMax) : static_cast<float>(x);
}

HRX_DEVICE float load_float(const char* address, DType dtype) {
  if (dtype == DType::float32) return at<float>(address);
  if (dtype == DType::float64) return narrow_double(at<double>(address));
  return widen(at<u16>(address), dtype);
}

// Calls `body(read)`, where `read(address)` is load_float. The type is looked at once, for all of the reads.
template <class Body>
HRX_DEVICE void with_float_reader(DType dtype, const Body& body) {
  if (dtype == DType::float32) {
    body([](const char* address) HRX_INLINE_LAMBDA { return load_float(address, DType::float32); });
  } else if (dtype == DType::float64) {
    body([](const char* address) HRX_INLINE_LAMBDA { return load_float(address, DType::float64); });
  } else {
    body([dtype](const char* address) HRX_INLINE_LAMBDA { return widen(at<u16>(address), dtype); });
  }
}

HRX_DEVICE void store_float(char* address, DType dtype, float x) {
  if (dtype == DType::float32) {
    at<float>(address) = x;
  } else {
    at<u16>(address) = narrow(x, dtype);
  }
}

template <int Rank, class... Index>
HRX_DEVICE float load_float(const Tensor<Rank>& tensor, Index... index) {
  return load_float(static_cast<const char*>(locate(tensor, index...)), tensor.dtype);
}

template <int Rank, class... Index>
HRX_DEVICE i64 load_integer(const Tensor<Rank>& tensor, Index... index) {
  const char* address = locate(tensor, index...);
  return tensor.dtype == DType::int64 ? at<i64>(address) : at<int>(address);
}

// Eight adjacent channels of one row.
struct Run {
  float value[kChunkSize];
};

HRX_DEVICE Run scaled(Run run, float factor) {
  HRX_UNROLL
  for (float& x : run.value) x *= factor;
  return run;
}

HRX_DEVICE float add_dot(float sum, const Run& a, const Run& b) {
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) sum = fused(a.value[i], b.value[i], sum);
  return sum;
}

HRX_DEVICE Run widen(const Chunk chunk, DType dtype) {
  Run run;
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) run.value[i] = widen(chunk.word[i / 2] >> i % 2 * 16, dtype);
  return run;
}

HRX_DEVICE Chunk narrow(const Run& run, DType dtype) {
  Chunk chunk;
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) {
    chunk.word[i] = narrow(run.value[2 * i], dtype) | u32{narrow(run.value[2 * i + 1], dtype)} << 16;
  }
  return chunk;
}

HRX_DEVICE Run load_aligned_floats(const void* address) {
  const Chunk* source = static_cast<const Chunk*>(address);
  const Chunk chunks[2] = {source[0], source[1]};
  Run run;
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) run.value[i] = bit_cast<float>(chunks[i / 4].word[i % 4]);
  return run;
}

HRX_DEVICE void store_aligned_floats(void* address, const Run& run) {
  Chunk chunks[2];
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) chunks[i / 4].word[i % 4] = bit_cast<u32>(run.value[i]);
  static_cast<Chunk*>(address)[0] = chunks[0];
  static_cast<Chunk*>(address)[1] = chunks[1];
}

// Whether the run at `address` lies whole, packed and aligned, so that it moves in 16-byte accesses.
template <int Rank>
HRX_DEVICE bool is_vector_run(const Tensor<Rank>& tensor, const char* address, int channel) {
  const int element_bytes = tensor.dtype == DType::float32 ? 4 : 2;
  return tensor.dtype != DType::float64 && tensor.stride_bytes[Rank - 1] == element_bytes &&
         channel + kChunkSize <= tensor.extent[Rank - 1] && reinterpret_cast<u64>(address) % kChunkBytes == 0;
}

// Channels `channel` to `channel + 7` of the row at `row`; those past the last axis read as 0.
template <int Rank>
HRX_DEVICE Run load_run(const Tensor<Rank>& tensor, const char* row, int channel) {
  const i64 channel_stride_bytes = tensor.stride_bytes[Rank - 1];
  const char* address = row + channel * channel_stride_bytes;
  if (is_vector_run(tensor, address, channel)) {
    return tensor.dtype == DType::float32 ? load_aligned_floats(address)
                                          : widen(at<Chunk>(address), tensor.dtype);
  }
  // A rolled loop keeps this rare path small; shifting avoids a run-time index into registers.
  Run run = {};
  HRX_NO_UNROLL
  for (int i = 0; i < kChunkSize; ++i, address += channel_stride_bytes) {
    HRX_UNROLL
    for (int j = 1; j < kChunkSize; ++j) run.value[j - 1] = run.value[j];
    run.value[kChunkSize - 1] = channel + i < tensor.extent[Rank - 1] ? load_float(address, tensor.dtype) : 0;
  }
  return run;
}

// The counterpart of load_run; channels past the last axis are dropped.
template <int Rank>
HRX_DEVICE void store_run(const Tensor<Rank>& tensor, char* row, int channel, Run run) {
  const i64 channel_stride_bytes = tensor.stride_bytes[Rank - 1];
  char* address = row + channel * channel_stride_bytes;
  if (HRX_RARELY(!is_vector_run(tensor, address, channel))) {
    const int count = lesser(kChunkSize, tensor.extent[Rank - 1] - channel);
    HRX_NO_UNROLL
    for (int i = 0; i < count; ++i, address += channel_stride_bytes) {
      store_float(address, tensor.dtype, run.value[0]);
      HRX_UNROLL
      for (int j = 1; j < kChunkSize; ++j) run.value[j - 1] = run.value[j];
    }
  } else if (tensor.dtype == DType::float32) {
    store_aligned_floats(address, run);
  } else if (tensor.dtype == DType::float16) {
    at<Chunk>(address) = narrow(run, DType::float16);
  } else {
    at<Chunk>(address) = narrow(run, DType::bfloat16);
  }
}

// One item of a [batch, token, head, item] grid, counted with the item fastest.
struct GridItem {
  int batch, token, head, item;
  bool in_range;
};

HRX_DEVICE GridItem find_item(u32 index, const Tensor<4>& shape, u32 items_per_row) {
  const u32 heads = shape.extent[kHead], tokens = shape.extent[kToken];
  const u32 row = index / items_per_row;
  const u32 batch = row / heads / tokens;
  return {static_cast<int>(batch), static_cast<int>(row / heads % tokens), static_cast<int>(row % heads),
          static_cast<int>(index % items_per_row), batch < static_cast<u32>(shape.extent[kBatch])};
}

template <int Threads>
HRX_DEVICE u32 global_thread_index() {
  return static_cast<u32>(group_index()) * Threads + thread_index();
}

// Where each thread takes one run of one row.
template <int Threads>
HRX_DEVICE GridItem find_run(const Tensor<4>& rows) {
  return find_item(global_thread_index<Threads>(), rows, ceil_div(rows.extent[kChannel], kChunkSize));
}

struct NoShared {};

}  // namespace hrx
