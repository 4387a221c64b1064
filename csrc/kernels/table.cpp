// Compiled once per instruction set. TREADLE_ISA is its name, and TREADLE_SIMD its header's.
#define TEXT(x) #x
#define EXPANDED_TEXT(x) TEXT(x)
#include EXPANDED_TEXT(simd/TREADLE_SIMD.h)

#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/formats.h"
#include "kernels/rows.h"
#include "kernels/text_attention.h"

#if TREADLE_LANES == 16 && defined(TREADLE_VNNI)
#define TREADLE_AMX
#include "kernels/amx.h"
#elif defined(TREADLE_I8MM)
#include "kernels/i8mm.h"
#endif

namespace treadle::tables {

static constexpr Kernels table(const char* name, decltype(Kernels::multiply) multiply) {
    return {
        name, kLanes,
        panel_sizes, widen, pack_row, pack_coded, unpack_row, prepare_row, multiply, project,
        blend, gate, soft_cap, normalize, rotate_head,
        convolve, delta_rule,
        {kAttention<Float16Kv>, kAttention<Int16Kv>, kAttention<Int8Kv>}, merge_partials,
        attend_text,
        argmax, exponentiate,
    };
}

extern const Kernels TREADLE_ISA = table(EXPANDED_TEXT(TREADLE_ISA), multiply<kStreams>);

// Extensions that differ in their products alone.
#ifdef TREADLE_AMX
extern const Kernels avx512bf16 = table("avx512bf16", multiply_with_bf16);
extern const Kernels amx = table("amx", multiply_with_amx);
#elif defined(TREADLE_I8MM)
extern const Kernels i8mm = table("i8mm", multiply_with_i8mm);
#endif

}  // namespace treadle::tables
