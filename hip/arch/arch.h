// Selects the target. Nothing outside this folder knows which one it is.
//
// Every target provides, over waves of 32 lanes:
//   Accumulator     a 16x16 float32 tile; a lane holds 8 elements, in kRowSlots different rows
//   Operand         a 16x16 tile of Float16 or BFloat16; the LDS tiles have an element type too
//   multiply_add    C += A * B^T, for operands of one type
//   RowTile         LDS whose rows are the rows of an operand (Q, K)
//   ColumnTile      LDS whose columns are the rows of an operand (V)
//   BlockColumnTile the same, for lanes that each fill 32 columns
//   DualTile        LDS that is both (MLA)
//   TileCopy        global memory to any tile, in flight between start() and finish()
//   load_whole      one access of up to 16 bytes; also store_whole, and load_loose with less alignment
//   invariant       a number that a wave shares, kept through a loop; also invariant_lds, for an address
//   kept            the same, for a number that differs between lanes
//   LooseBlock      all or part of a ggml block on its way to registers, from an even address
#pragma once

#if defined(__CUDACC__)
#include "arch/nvidia.h"
#include "arch/nvidia_access.h"
#else
#if defined(__GFX12__) || defined(HRX_SIMULATE_GFX12)
#include "arch/gfx12.h"
#else
#include "arch/gfx11.h"
#endif
#include "arch/rdna_tiles.h"
#endif
