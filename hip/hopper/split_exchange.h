// Joins the splits that a cluster's workgroups hold in registers, with the merge kernel's sums.
//
// The results are cut into pieces, eight rows by 32 channels, which are dealt to the workgroups. The way
// between SMs takes the time, so the loading squad joins each piece as it arrives, while the others go on
// sending.
#pragma once

#include "attention/merge.h"
#include "hopper/output.h"

namespace hrx::attention::hopper {

template <class Shape>
class SplitExchange {
  static constexpr u32 kSplits = Shape::kCluster, kSenders = Shape::kSquads * kSquadWaves;
  static constexpr u32 kWavePieces = Shape::kSquadChannels / kBlockChannels * kRowSlots;
  static constexpr u32 kPieces = kSenders * kWavePieces, kOwnPieces = (kPieces + kSplits - 1) / kSplits;

  struct alignas(kChunkBytes) HalfRun {
    float value[kChunkSize / 2];
  };

 public:
  struct Inbox {
    HalfRun pieces[kOwnPieces][kSplits][2][kWaveSize];
    SoftmaxState states[kSplits][Shape::kRows];
  };
  struct Gates {
    Gate pieces[kOwnPieces], states;
  };

  // `inbox` may have another use until its workgroup sends.
  HRX_DEVICE SplitExchange(const Work& work, Gates& gates, Inbox& inbox)
      : work_(work), gates_(gates), inbox_(inbox) {}

  // By a squad that will send.
  HRX_DEVICE void set_up() {
    const auto expect = [](Gate& gate, u32 bytes)
                            HRX_INLINE_LAMBDA { gate.reset(1), gate.expect_bytes(bytes), gate.arrive(); };
    if (thread_index() % kSquadThreads == 0) {
      expect(gates_.states, sizeof(inbox_.states));
      HRX_NO_UNROLL
      for (Gate& gate : gates_.pieces) expect(gate, sizeof(inbox_.pieces[0]));
    }
    __syncwarp();
  }

  // By the squads that compute.
  HRX_DEVICE void send(Softmax<Shape>& softmax) {
    leave_for_cluster();
    const SoftmaxState states[kRowSlots] = {softmax.state(0), softmax.state(1)};
    const float factors[kRowSlots] = {softmax.share_of_values(states[0], states[0]),
                                      softmax.share_of_values(states[1], states[1])};
    const u32 sender = from_first_lane(wave_index()) - kSquadWaves;
    wait_for_cluster();
    if (const u32 slot = lane_index() % 4; sender < kSquadWaves && slot < kRowSlots) {
      HRX_UNROLL
      for (u32 to = 0; to < kSplits; ++to) {
        send_in_cluster(
            SoftmaxState{slot ? states[1].max : states[0].max, slot ? states[1].sum : states[0].sum},
            inbox_.states[rank()][Shape::row_of(lane_index(), slot)], gates_.states, to);
      }
    }
    __syncwarp();
    // Rolled, since this code is cold; shifting avoids a run-time index into registers.
    auto& values = softmax.values[0];
    HRX_NO_UNROLL
    for (u32 turn = 0; turn < kWavePieces; turn += kRowSlots) {
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        Run run;
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i)
          run.value[i] = mean(lane_value(values, slot, i / 2, i % 2), factors[slot]);
        send_piece({(turn + slot) * kSenders + sender}, run);
      }
      HRX_UNROLL
      for (int tile = 2; tile < Shape::kChannelTiles; ++tile) values[tile - 2] = values[tile];
    }
  }

  // By the loading squad, which thus keeps the workgroup until all that is sent to it has come.
  HRX_DEVICE void join(const AttentionParams& p) const {
    leave_for_cluster<false>();
    wait_for_cluster();
    gates_.states.wait(0);
    HRX_NO_UNROLL
    for (u32 place = from_first_lane(wave_index()); place * kSplits + rank() < kPieces;
         place += kSquadWaves) {
      const Piece piece = {place * kSplits + rank()};
      if (piece.first_row() < work_.rows) join_piece(p, piece, place);
    }
  }

 private:
  // Numbered by the turn in which it is sent, then by its sender.
  struct Piece {
    u32 index;

    HRX_DEVICE int first_row() const {
      return index % kSquadWaves * kTileSize + accumulator_row(0, index / kSenders % kRowSlots);
    }
    HRX_DEVICE int first_channel() const {
      return index % kSenders / kSquadWaves * Shape::kSquadChannels +
             index / kSenders / kRowSlots * kBlockChannels;
    }
  };

  static HRX_DEVICE u32 rank() { return rank_in_cluster<kSplits>(); }

  HRX_DEVICE void send_piece(Piece piece, const Run& run) {
    if (piece.first_row() >= work_.rows) return;
    const u32 place = piece.index / kSplits;
    HRX_UNROLL
    for (int half = 0; half < 2; ++half) {
      HalfRun four;
      memcpy(&four, run.value + half * 4, sizeof(four));
      send_in_cluster(four, inbox_.pieces[place][rank()][half][lane_index()], gates_.pieces[place],
                      piece.index % kSplits);
    }
  }

  HRX_DEVICE void join_piece(const AttentionParams& p, Piece piece, u32 place) const {
    const int index = piece.first_row() + accumulator_row(lane_index(), 0);
    const QueryRow row = work_.row(p, index);
    const SoftmaxState sink = sink_state(p.sinks, row.head);
    gates_.pieces[place].wait(0);
    PartialRun parts[kSplits];
    HRX_UNROLL
    for (u32 split = 0; split < kSplits; ++split) {
      const HalfRun halves[2] = {inbox_.pieces[place][split][0][lane_index()],
                                 inbox_.pieces[place][split][1][lane_index()]};
      parts[split] = {inbox_.states[split][index], bit_cast<Run>(halves)};
    }
    const PartialRun joined = join_splits<kWaveSize>(parts);
    const int channel = piece.first_channel() + lane_index() % 4 * kChunkSize;
    const bool stores = index < work_.rows && channel < p.out.extent[kChannel];
    char* lse = stores && channel == 0 && p.lse.data ? work_.sequence.locate_row(p.lse, row) : nullptr;
    const Run result = scaled(joined.mean, finish_row(joined.state, sink, lse));
    const u64 halves[2] = {pack_plain_result<typename Shape::Element>(p, result.value),
                           pack_plain_result<typename Shape::Element>(p, result.value + 4)};
    Chunk chunk = bit_cast<Chunk>(halves);
    transpose_in_quads(chunk.word);
    if (stores) at<Chunk>(work_.sequence.locate_row(p.out, row) + channel * sizeof(u16)) = chunk;
  }

  const Work& work_;
  Gates& gates_;
  Inbox& inbox_;
};

}  // namespace hrx::attention::hopper
