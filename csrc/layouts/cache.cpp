#include "cache/params.h"
#include "layouts/declare.h"

#define HRX_PART(name, Struct) add_part(layout, offsetof(Params, name), layouts().at(#Struct))

namespace hrx::cache {

// The fields of a struct inside another keep their own names.
static void add_part(Layout& layout, std::size_t offset_bytes, const Layout& part) {
  for (auto [name, field] : part.fields) {
    field.offset_bytes += offset_bytes;
    layout.fields[name] = field;
  }
}

HRX_DECLARE_LAYOUT(RopeParams, HRX_MEMBER(x), HRX_MEMBER(out), HRX_MEMBER(positions), HRX_MEMBER(inv_freq),
                   HRX_MEMBER(ratio_low), HRX_MEMBER(ratio_high), HRX_MEMBER(section_pairs),
                   HRX_MEMBER(sections), HRX_MEMBER(section_mode), HRX_MEMBER(pairs), HRX_MEMBER(interleaved),
                   HRX_MEMBER(scale), HRX_MEMBER(backwards));
HRX_DECLARE_LAYOUT(AppendParams, HRX_MEMBER(rows), HRX_MEMBER(caches), HRX_MEMBER(slots), HRX_MEMBER(formats),
                   HRX_MEMBER(scales), HRX_MEMBER(key_groups));
HRX_DECLARE_LAYOUT(RopeAppendParams, HRX_PART(rope, RopeParams), HRX_PART(append, AppendParams));

}  // namespace hrx::cache
