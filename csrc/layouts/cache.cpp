#include "cache/params.h"
#include "layouts/declare.h"

namespace hrx::cache {

HRX_DECLARE_LAYOUT(RopeParams, HRX_MEMBER(x), HRX_MEMBER(out), HRX_MEMBER(positions), HRX_MEMBER(inv_freq),
                   HRX_MEMBER(ratio_low), HRX_MEMBER(ratio_high), HRX_MEMBER(section_pairs),
                   HRX_MEMBER(sections), HRX_MEMBER(section_mode), HRX_MEMBER(pairs), HRX_MEMBER(interleaved),
                   HRX_MEMBER(scale));
HRX_DECLARE_LAYOUT(AppendParams, HRX_MEMBER(rows), HRX_MEMBER(caches), HRX_MEMBER(slots), HRX_MEMBER(formats),
                   HRX_MEMBER(scales), HRX_MEMBER(key_groups));

}  // namespace hrx::cache
