// Intel's matrix unit, for the linear layers in bf16 and int8. Its eight registers each hold 16 rows of 16 words, and a
// panel already has pairs or quadruples side by side, as its second operand must.
#pragma once
#include "formats.h"

// The format `Narrow`, with its products on AMX. Whoever multiplies has room for whole tiles of rows and of sums.
template <class Narrow>
struct OnAmx : Narrow {
    using Base = Narrow;
    static constexpr int ROWS = 32;
};

template <class Format>
constexpr bool IS_ON_AMX = false;
template <class Narrow>
constexpr bool IS_ON_AMX<OnAmx<Narrow>> = true;

// Shapes this thread's registers while it lives. They are shaped anew each time, since oneDNN shapes them too.
template <class Format>
struct AmxRegisters {};

#if HAS_AMX
constexpr Index AMX_SIDE = 16;

template <class Narrow>
struct AmxRegisters<OnAmx<Narrow>> {
    AmxRegisters() {
        alignas(64) static constexpr struct {
            uint8_t palette = 1, unused[15] = {};
            uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
            uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
        } SHAPES;
        _tile_loadconfig(&SHAPES);
    }
    ~AmxRegisters() { _tile_release(); }
};

// The instructions take their registers as literals.
#define ADD_PRODUCT(sums, left, right)     \
    if constexpr (IS_SCALED<Format>) {     \
        _tile_dpbusd(sums, left, right);   \
    } else {                               \
        _tile_dpbf16ps(sums, left, right); \
    }

// The sums of up to 32 rows, over a depth of whole registers. Two registers of rows meet two of columns, so that each
// load serves two products.
template <class Format>
void amx_tile(ConstMatrix rows, Index count, const float* panel, Index depth, Matrix out) {
    const Index row_bytes = rows.stride * 4, panel_bytes = PANEL * 4, out_bytes = out.stride * 4;
    for (Index column = 0; column < PANEL; column += 2 * AMX_SIDE) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        for (Index k = 0; k < depth; k += AMX_SIDE) {
            _tile_loadd(4, rows[0] + k, row_bytes);
            _tile_loadd(6, panel + k * PANEL + column, panel_bytes);
            ADD_PRODUCT(0, 4, 6)
            _tile_loadd(7, panel + k * PANEL + column + AMX_SIDE, panel_bytes);
            ADD_PRODUCT(1, 4, 7)
            if (count <= AMX_SIDE) continue;
            _tile_loadd(5, rows[AMX_SIDE] + k, row_bytes);
            ADD_PRODUCT(2, 5, 6)
            ADD_PRODUCT(3, 5, 7)
        }
        _tile_stored(0, out[0] + column, out_bytes);
        _tile_stored(1, out[0] + column + AMX_SIDE, out_bytes);
        _tile_stored(2, out[AMX_SIDE] + column, out_bytes);
        _tile_stored(3, out[AMX_SIDE] + column + AMX_SIDE, out_bytes);
    }
    for (Index r = 0; r < count && IS_SCALED<Format>; r++) {
        UNROLLED for (int i = 0; i < PANEL; i += LANES) store(out[r] + i, as_floats((Ints)load(out[r] + i)));
    }
}
#undef ADD_PRODUCT
#endif

template <class Narrow>
using OnAmxIfThere = std::conditional_t<HAS_AMX, OnAmx<Narrow>, Narrow>;
