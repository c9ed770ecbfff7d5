// The numbers of a workgroup's partial barriers.
#pragma once

namespace hrx::attention::hopper {

enum BarrierNumber { kLoadersBarrier = 1, kQueriesBarrier, kFirstTurnBarrier };

}  // namespace hrx::attention::hopper
