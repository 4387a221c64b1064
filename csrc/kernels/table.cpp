// Compiled once per instruction set, with TREADLE_ISA naming its header in simd/.
#define TEXT(x) #x
#define EXPANDED_TEXT(x) TEXT(x)
#include EXPANDED_TEXT(simd/TREADLE_ISA.h)

#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/matmul.h"
#include "kernels/rows.h"

namespace treadle::tables {

extern const Kernels TREADLE_ISA = {
    EXPANDED_TEXT(TREADLE_ISA), kLanes, kQuantizedTileRows,
    panel_sizes, widen, pack_row, pack_coded, unpack_row, quantize_row, multiply,
    blend, gate, soft_cap, normalize, rotate_head,
    convolve, delta_rule,
    store_head, attend_block, merge_partials, finish_attention,
    argmax, exponentiate,
};

}  // namespace treadle::tables
