// `columns` value columns of one head's state, in a workgroup's registers, and one token's step in float32.
//
// The rows are cut into bands, each held by a wave or by part of one, so the state moves in whole sectors and
// a key element is the same for a band's lanes. The order of the sums depends only on the number of bands.
#pragma once

#include "arch/roles.h"
#include "common/elements.h"

namespace hrx::delta {

template <class Config, int Bands, int BandLanes = kWaveSize>
class RecurrentState {
  static constexpr int kKeyDim = Config::head_dim;
  static constexpr int kBandRows = kKeyDim / Bands;

 public:
  static constexpr int kLaneColumns = Config::columns / BandLanes;

  struct alignas(kLaneColumns * sizeof(float)) LaneColumns {
    float value[kLaneColumns];
  };
  struct alignas(kChunkBytes) KeyRows {
    float q[kKeyDim], k[kKeyDim];  // q includes the scale
  };
  using BandSums = LaneColumns[Bands][BandLanes];

  static HRX_DEVICE int lane_in_band() { return lane_index() % u32{BandLanes}; }

  HRX_DEVICE explicit RecurrentState(int first_column) : first_column_(first_column) {}

  // `matrix` is the address of the head's [key, value] matrix.
  template <int Rank>
  HRX_DEVICE void load(const Tensor<Rank>& tensor, char* matrix) {
    for_each_part(tensor, matrix, [](const auto& memory, auto& held) HRX_INLINE_LAMBDA { held = memory; });
  }
  template <int Rank>
  HRX_DEVICE void store(const Tensor<Rank>& tensor, char* matrix) {
    for_each_part(tensor, matrix, [](auto& memory, const auto& held) HRX_INLINE_LAMBDA { memory = held; });
  }

  // The same for a square, packed and aligned matrix, in which every offset is a constant.
  HRX_DEVICE void load_packed(char* matrix) {
    HRX_UNROLL
    for (int row = 0; row < kBandRows; ++row) rows_[row] = load_whole(packed_part(matrix, row));
  }
  HRX_DEVICE void store_packed(char* matrix) const {
    HRX_UNROLL
    for (int row = 0; row < kBandRows; ++row) packed_part(matrix, row) = rows_[row];
  }

  // Decays the state and writes the token into it. Meets one barrier.
  template <class DecayOfRow>
  HRX_DEVICE void update(const KeyRows& token, const DecayOfRow& decay_of, const LaneColumns& v, float beta,
                         BandSums& parts) {
    const int lane = lane_in_band();
    LaneColumns recalled = {};
    HRX_UNROLL
    for (int row = 0; row < kBandRows; ++row) {
      const float decay = decay_of(first_row() + row), k = token.k[first_row() + row];
      HRX_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) {
        rows_[row].value[c] *= decay;
        recalled.value[c] = fused(k, rows_[row].value[c], recalled.value[c]);
      }
    }
    store_whole(parts[band()][lane], recalled);
    barrier_across_roles();

    recalled = load_whole(parts[0][lane]);
    HRX_UNROLL
    for (int other = 1; other < Bands; ++other) {
      const LaneColumns part = load_whole(parts[other][lane]);
      HRX_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) recalled.value[c] += part.value[c];
    }
    LaneColumns written = v;
    HRX_UNROLL
    for (int c = 0; c < kLaneColumns; ++c) written.value[c] = beta * (written.value[c] - recalled.value[c]);
    HRX_UNROLL
    for (int row = 0; row < kBandRows; ++row) {
      const float k = token.k[first_row() + row];
      HRX_UNROLL
      for (int c = 0; c < kLaneColumns; ++c)
        rows_[row].value[c] = fused(k, written.value[c], rows_[row].value[c]);
    }
  }

  // Leaves this band's share of the token's output in `outputs`.
  HRX_DEVICE void read_out(const KeyRows& token, BandSums& outputs) const {
    LaneColumns output = {};
    HRX_UNROLL
    for (int row = 0; row < kBandRows; ++row) {
      const float q = token.q[first_row() + row];
      HRX_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) output.value[c] = fused(q, rows_[row].value[c], output.value[c]);
    }
    store_whole(outputs[band()][lane_in_band()], output);
  }

 private:
  static HRX_DEVICE int band() {
    return BandLanes == kWaveSize ? wave_index() : thread_index() / u32{BandLanes};
  }
  static HRX_DEVICE int first_row() { return band() * kBandRows; }

  HRX_DEVICE LaneColumns& packed_part(char* matrix, int row) const {
    const u32 first = first_row() * kKeyDim + first_column_ + lane_in_band() * kLaneColumns;
    return at<LaneColumns>(matrix + first * u32{sizeof(float)} + row * kKeyDim * sizeof(float));
  }

  // Calls `move(address, registers)` for this lane's part of the [key, value] matrix at `matrix`.
  template <int Rank, class Move>
  HRX_DEVICE void for_each_part(const Tensor<Rank>& tensor, char* matrix, const Move& move) {
    const i64 row_stride_bytes = tensor.stride_bytes[Rank - 2];
    const i64 column_stride_bytes = tensor.stride_bytes[Rank - 1];
    const int column = first_column_ + pinned(lane_in_band()) * kLaneColumns;
    const int rows = tensor.extent[Rank - 2] - pinned(first_row());
    const int columns = tensor.extent[Rank - 1] - column;
    char* address = matrix + first_row() * row_stride_bytes + column * column_stride_bytes;
    const bool whole = rows >= kBandRows && columns >= kLaneColumns && column_stride_bytes == sizeof(float) &&
                       (reinterpret_cast<u64>(address) | row_stride_bytes) % sizeof(LaneColumns) == 0;
    if (whole) {
      HRX_UNROLL
      for (int row = 0; row < kBandRows; ++row, address += row_stride_bytes) {
        move(at<LaneColumns>(address), rows_[row]);
      }
    } else {
      HRX_SIDE_PATH("strided state");
      HRX_UNROLL
      for (int row = 0; row < kBandRows; ++row, address += row_stride_bytes) {
        HRX_UNROLL
        for (int c = 0; c < kLaneColumns; ++c) {
          if (row < rows && c < columns)
            move(at<float>(address + c * column_stride_bytes), rows_[row].value[c]);
        }
      }
    }
  }

  const int first_column_;
  LaneColumns rows_[kBandRows] = {};
};

}  // namespace hrx::delta
