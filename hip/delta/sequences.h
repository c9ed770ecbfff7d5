// Finds a sequence's tokens and state. Indices are clamped here, so bad contents never leave an array.
#pragma once

#include "common/elements.h"
#include "delta/params.h"

namespace hrx::delta {

struct Sequence {
  int index;
  int batch, first_token, length;
  int state_slot;  // negative for a sequence that is skipped

  HRX_DEVICE bool skipped() const { return state_slot < 0; }
};

HRX_DEVICE int packed_boundary(const Tensor<1>& cu_seqlens, int tokens, int index) {
  return static_cast<int>(clamp<i64>(load_integer(cu_seqlens, index), 0, tokens));
}

HRX_DEVICE int packed_boundary(const Sequences& all, int index) {
  return packed_boundary(all.cu_seqlens, all.tokens, index);
}

HRX_DEVICE int state_slot_of(const Tensor<1>& state_indices, int slots, int index) {
  if (!HRX_RARELY(state_indices.data)) return index;
  const i64 slot = load_integer(state_indices, index);
  return slot >= 0 && slot < slots ? static_cast<int>(slot) : -1;
}

HRX_DEVICE Sequence find_sequence(const Sequences& all, int index) {
  Sequence sequence = {index, index, 0, all.tokens, state_slot_of(all.state_indices, all.state_slots, index)};
  if (all.cu_seqlens.data) {
    sequence.batch = 0;
    sequence.first_token = packed_boundary(all, index);
    sequence.length = greater(packed_boundary(all, index + 1) - sequence.first_token, 0);
  }
  return sequence;
}

// Numbers the tiles of `Tokens` tokens of all sequences without a prefix sum: each packed sequence is given
// one spare slot. Every sequence, an empty one too, has at least one.
template <int Tokens>
struct TileSlots {
  static HRX_DEVICE int first_of(const Sequences& all, const Sequence& sequence) {
    return all.cu_seqlens.data ? sequence.first_token / Tokens + sequence.index
                               : sequence.index * per_batch_entry(all);
  }

  static HRX_DEVICE Sequence owner(const Sequences& all, int slot) {
    if (!all.cu_seqlens.data) return find_sequence(all, slot / per_batch_entry(all));
    int low = 0;
    for (int high = all.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool starts_later = packed_boundary(all, middle) / Tokens + middle > slot;
      low = starts_later ? low : middle;
      high = starts_later ? middle : high;
    }
    return find_sequence(all, low);
  }

 private:
  static HRX_DEVICE int per_batch_entry(const Sequences& all) {
    return greater(ceil_div(all.tokens, Tokens), 1);
  }
};

// The tile that has a slot. A spare slot's is empty.
template <int Tokens>
struct Span {
  Sequence sequence;
  int first, end;

  HRX_DEVICE Span(const Sequences& all, int slot) : sequence(TileSlots<Tokens>::owner(all, slot)) {
    first = (slot - TileSlots<Tokens>::first_of(all, sequence)) * Tokens;
    end = first < 0 ? first : lesser(first + Tokens, sequence.length);
  }

  HRX_DEVICE int tokens() const { return end - first; }

  // `token` counts from the span's first.
  template <int Rank>
  HRX_DEVICE char* row(const Tensor<Rank>& tensor, int token, int head) const {
    return locate(tensor, sequence.batch, sequence.first_token + first + token, head);
  }
};

// How many of a sequence's first tokens the chunked kernels take; the recurrent kernel takes the rest. It
// follows from the sequence's own length, which keeps its bits independent of its neighbours.
HRX_DEVICE int chunked_tokens(const DeltaParams& p, const Sequence& sequence) {
  const int tokens = sequence.length - (p.snapshots.data ? p.snapshots.extent[1] : 0);
  return tokens >= p.min_chunked_tokens && !sequence.skipped() ? tokens : 0;
}

HRX_DEVICE int key_head_of(const DeltaParams& p, int value_head) {
  const int key_heads = p.k.extent[kHead];
  return p.tiled_heads ? value_head % key_heads : value_head / (p.v.extent[kHead] / key_heads);
}

// The `member`th of the value heads that read one key head.
HRX_DEVICE int value_head_of(const DeltaParams& p, int key_head, int member) {
  const int key_heads = p.k.extent[kHead];
  return p.tiled_heads ? member * key_heads + key_head : key_head * (p.v.extent[kHead] / key_heads) + member;
}

}  // namespace hrx::delta
