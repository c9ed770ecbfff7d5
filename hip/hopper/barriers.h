// The numbers of a workgroup's partial barriers.
#pragma once

namespace hrx::attention::hopper {

enum BarrierNumber {
  kLoadersBarrier = 1,
  kRelayBarrier,
  kFirstTurnBarrier,
  kQueriesBarrier = kFirstTurnBarrier,  // no kernel has both
};

}  // namespace hrx::attention::hopper
