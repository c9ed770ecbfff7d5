// Selects the target. Nothing outside this folder knows which one it is.
//
// Every target provides, over waves of 32 lanes:
//   Accumulator     a 16x16 float32 tile; a lane holds 8 elements, in kRowSlots different rows
//   Operand         a 16x16 tile of 16-bit values
//   multiply_add    C += A * B^T
//   RowTile         LDS whose rows are the rows of an operand (Q, K)
//   ColumnTile      LDS whose columns are the rows of an operand (V)
//   DualTile        LDS that is both (MLA)
//   TileCopy        global memory to any tile, in flight between start() and finish()
//   RegisterStage   the same, with a conversion on the way
#pragma once

#if defined(__CUDACC__)
#include "arch/nvidia.h"
#else
#include "arch/gfx11.h"
#endif
