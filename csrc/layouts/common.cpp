#include "layouts/declare.h"

namespace hrx {

HRX_DECLARE_LAYOUT(CopyParams, HRX_MEMBER(source), HRX_MEMBER(destination), HRX_MEMBER(element_bytes),
                   HRX_MEMBER(word_bytes));
HRX_DECLARE_LAYOUT(UploadParams, HRX_MEMBER(destination), HRX_MEMBER(first_byte), HRX_MEMBER(byte_count),
                   HRX_MEMBER(source));

}  // namespace hrx
