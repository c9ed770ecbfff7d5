// Where copies go straight to LDS: each wave's 16 rows of packed bytes there, from any even addresses.
#pragma once

#include "arch/arch.h"

namespace hrx {

template <int MostBytes, int Waves>
class LooseRows;

#if defined(__CUDACC__)
// Copies must be aligned, so a row comes with the bytes before it in its first chunk. Nothing past its end is
// touched. Several lanes copy the chunks that are full wherever the row starts, and two lanes its tail.
template <int MostBytes, int Waves>
class LooseRows {
  static constexpr int kRowLanes = MostBytes / kChunkBytes, kRowStep = kWaveSize / kRowLanes;
  static constexpr int kPasses = kTileSize / kRowStep, kChunks = kRowLanes + 2;
  static constexpr int kLateBytes = 2 * kChunkBytes;  // taken off a late tail, so that none of it is copied

  // An odd number of chunks spreads the rows over the banks.
  struct Row {
    Chunk chunks[kChunks];
    RowPlace places[2];  // the same, from both lanes
  };

 public:
  struct Shared {
    Row rows[Waves * kTileSize];
  };

  // For `bytes` of each row, from `first_byte` on. This lane is to read the rows from `read_row` on. With
  // `late_tails`, read_tails() must follow the copies.
  HRX_DEVICE LooseRows(int first_byte, int bytes, int read_row, bool late_tails) {
    const int lane = lane_index(), chunk = lane % kRowLanes, tail_chunk = bytes / kChunkBytes + lane % 2;
    const auto row_byte = [](int row) -> int { return (wave_index() * kTileSize + row) * sizeof(Row); };
    row_ = kept(lane / kRowLanes);
    from_byte_ = kept(first_byte + chunk * kChunkBytes);
    to_byte_ = kept(chunk < bytes / kChunkBytes ? row_byte(row_) + chunk * kChunkBytes : -1);
    tail_row_ = kept(lane / 2);
    tail_from_byte_ = kept(first_byte + tail_chunk * kChunkBytes);
    tail_to_byte_ = kept(row_byte(tail_row_) + tail_chunk * kChunkBytes);
    tail_bytes_ = kept((bytes ? bytes - tail_chunk * kChunkBytes : -kChunkBytes) - late_tails * kLateBytes);
    place_byte_ = kept(row_byte(tail_row_) + sizeof(Row::chunks) + lane % 2 * sizeof(RowPlace));
    read_byte_ = kept(row_byte(read_row));
  }

  // After this, all that follows a row's bytes reads as zeros.
  HRX_DEVICE void clear(Shared& shared) const {
    HRX_NO_UNROLL
    for (int byte = tail_to_byte_ + 2 * kChunkBytes; byte + kChunkBytes <= place_byte_;
         byte += 2 * kChunkBytes)
      at_byte<Chunk>(shared, byte) = {};
  }

  // `source` is a TileCopy's. A dead row reads as zeros. There is no branch here, since after one ptxas waits
  // for the copies before it to leave their registers.
  template <class Source>
  HRX_DEVICE void start(Shared& shared, const Source& source) const {
    SourceRow rows[kPasses];
    HRX_UNROLL
    for (int i = 0; i < kPasses; ++i) rows[i] = source(row_, i * kRowStep);
    const SourceRow tail = source(tail_row_, 0);

    const u32 tile = shared_address(&shared);
    HRX_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      copy(to_byte_ >= 0, tile + to_byte_ + i * kRowStep * sizeof(Row), rows[i].address(from_byte_),
           rows[i].live ? kChunkBytes : 0);
    }
    const char* address = tail.address(tail_from_byte_);
    const int left_bytes = reinterpret_cast<u64>(address) % kChunkBytes + tail_bytes_;
    copy(true, tile + tail_to_byte_, address, tail.live ? clamp(left_bytes, 0, kChunkBytes) : 0);
    at_byte<RowPlace>(shared, place_byte_) = RowPlace::of({address, tail.live}, nullptr);
  }

  // For an array that ends within a chunk: compute-sanitizer would take a short copy for a read past it.
  HRX_DEVICE void read_tails(Shared& shared) const {
    const RowPlace tail = at_byte<RowPlace>(shared, place_byte_);
    const int before_bytes = (tail.bits - 1) % kChunkBytes;
    const u16* from = reinterpret_cast<const u16*>(tail.bits - 1 - before_bytes);
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i)
      if (tail.live() && 2 * i < before_bytes + tail_bytes_ + kLateBytes)
        (&at_byte<u16>(shared, tail_to_byte_))[i] = __ldg(from + i);
  }

  // These take a row past `read_row`. Its place is that of its tail, which with no `bytes` is `first_byte`.
  HRX_DEVICE RowPlace place(Shared& shared, int row) const {
    return (&at_byte<Row>(shared, read_byte_))[row].places[0];
  }
  HRX_DEVICE u16 half_word(Shared& shared, int row, u32 even_byte) const {
    return at_byte<u16>(shared, in_first_row(shared, row, even_byte) + row * sizeof(Row));
  }
  HRX_DEVICE u32 word(Shared& shared, int row, u32 even_byte, int words_ahead) const {
    const u32 byte = in_first_row(shared, row, even_byte);
    const u32* words = &at_byte<u32>(shared, byte & ~3u) + row * sizeof(Row) / 4 + words_ahead;
    return __funnelshift_r(words[0], words[1], byte * 8);
  }

 private:
  template <class T>
  static HRX_DEVICE T& at_byte(Shared& shared, u32 byte) {
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(&shared) + byte);
  }
  HRX_DEVICE u32 in_first_row(Shared& shared, int row, u32 byte) const {
    return (read_byte_ | (static_cast<u32>(place(shared, row).bits) & (kChunkBytes - 2))) + byte;
  }

  // Through L1, which joins the requests for a sector. What L2 fetches around them is another head's, whose
  // workgroup runs beside this one.
  static HRX_DEVICE void copy(bool wanted, u32 to, const char* within, int bytes) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global.L2::256B [%0], [%1], 16, %2;}" ::
            "r"(to),
        "l"(reinterpret_cast<u64>(within) / kChunkBytes * kChunkBytes), "r"(bytes), "r"(int{wanted})
        : "memory");
  }

  int row_, from_byte_, to_byte_;
  int tail_row_, tail_from_byte_, tail_to_byte_, tail_bytes_, place_byte_;
  int read_byte_;
};
#endif

}  // namespace hrx
