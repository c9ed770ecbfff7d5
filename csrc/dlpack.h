// Arrays of frameworks that are known only through DLPack.
#pragma once

#include "operand.h"

namespace hrx {

// The capsule is borrowed, not consumed, so its own destructor releases the producer's array.
void describe_capsule(Operand& operand, py::handle capsule, const std::string& name);

// NumPy cannot export bfloat16, so such results are exported as uint16 and then relabelled.
void relabel_as_bfloat16(py::handle capsule);

}  // namespace hrx
