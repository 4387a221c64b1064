// How each block type lies in a file, and the table of all types.
#include <cmath>

#include "runtime/source.h"

namespace treadle {

// Reads one group of a block. `part` counts the groups within the block.
struct BlockReader {
    const Kernels& kernels;
    const uint8_t* block;
    int part;
    Coding coding;
    const Grid* grid;
    CodedGroup group = {{}, {}, {{1, 1}, {1, 1}}, {}};

    float f16_at(int offset) const {
        float value;
        kernels.widen(block + offset, Format::f16, 1, &value);
        return value;
    }

    // Each of 32 bytes gives one code `bits` more bits, from `shift` on, at `place`.
    void add_bits(int offset, int shift, int bits, int place) {
        for (int i = 0; i < kCodedSize; i++) {
            group.codes[i] |= (block[offset + i] >> shift & ((1 << bits) - 1)) << place;
        }
    }

    void set_units(float scale, float offset = 0) { group.units[0] = scale, group.units[1] = offset; }

    void set_multiples(int first, int second) {
        group.multiples[0][0] = first, group.multiples[1][0] = second;
    }

    uint32_t word_at(int offset, int bytes) const {
        uint32_t word = 0;
        for (int i = 0; i < bytes; i++) word |= uint32_t(block[offset + i]) << 8 * i;
        return word;
    }

    void read_nibbles(int offset) {
        for (int i = 0; i < 16; i++)
            group.codes[i] = block[offset + i] & 15, group.codes[16 + i] = block[offset + i] >> 4;
    }

    // Q4_0 to Q5_1 and IQ4_NL: a scale, perhaps an offset, perhaps fifth bits, then the nibbles.
    void read_small() {
        set_units(f16_at(0), coding.has_offsets ? f16_at(2) : 0);
        const uint8_t* fifth_bits = block + (coding.has_offsets ? 4 : 2);
        const uint8_t* nibbles = fifth_bits + (coding.bits == 5 ? 4 : 0);
        read_nibbles(nibbles - block);
        if (coding.bits == 4) return;
        for (int i = 0; i < kCodedSize; i++)
            group.codes[i] |= (fifth_bits[i / 8] >> i % 8 & 1) << 4;
    }

    void read_q8_0() {
        set_units(f16_at(0));
        for (int i = 0; i < kCodedSize; i++) group.codes[i] = block[2 + i] ^ 128;
    }

    void read_q2_k() {
        add_bits(16 + part / 4 * 32, part % 4 * 2, 2, 0);
        set_units(f16_at(80), -f16_at(82));
        for (int half = 0; half < 2; half++) {
            group.multiples[half][0] = block[2 * part + half] & 15;
            group.multiples[half][1] = block[2 * part + half] >> 4;
        }
    }

    void read_q3_k() {
        add_bits(32 + part / 4 * 32, part % 4 * 2, 2, 0);
        add_bits(0, part, 1, 2);
        set_units(f16_at(108));
        for (int half = 0; half < 2; half++) {
            const int i = 2 * part + half;
            const int low = block[96 + i % 8] >> i / 8 * 4 & 15,
                      high = block[104 + i % 4] >> i / 4 * 2 & 3;
            group.multiples[half][0] = (high << 4 | low) - 32;
        }
    }

    // Twelve bytes hold eight scales and eight offsets of 6 bits.
    void read_q4_or_q5_k() {
        const uint8_t* packed = block + 4;
        const auto six_bits = [&](int which) {
            if (part < 4) return packed[4 * which + part] & 63;
            return (packed[4 + part] >> 4 * which & 15) | packed[4 * which + part - 4] >> 6 << 4;
        };
        set_units(f16_at(0), -f16_at(2));
        for (auto& half : group.multiples) half[0] = six_bits(0), half[1] = six_bits(1);
        add_bits((coding.bits == 5 ? 48 : 16) + part / 2 * 32, part % 2 * 4, 4, 0);
        if (coding.bits == 5) add_bits(16, part, 1, 4);
    }

    void read_q6_k() {
        add_bits(part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 4, 0);
        add_bits(128 + part / 4 * 32, part % 4 * 2, 2, 4);
        set_units(f16_at(208));
        for (int half = 0; half < 2; half++) group.multiples[half][0] = block[192 + 2 * part + half];
    }

    void read_u8_1() {
        set_units(f16_at(0), f16_at(2));
        add_bits(4, 0, 8, 0);
    }

    void read_iq4_xs() {
        set_units(f16_at(0));
        const int low = block[4 + part / 2] >> part % 2 * 4 & 15, high = word_at(2, 2) >> 2 * part & 3;
        set_multiples((high << 4 | low) - 32, (high << 4 | low) - 32);
        read_nibbles(8 + 16 * part);
    }

    void read_mxfp4() {
        set_units(block[0] < 2 ? 0 : std::ldexp(1.f, block[0] - 128));  // without denormals
        read_nibbles(1);
    }

    // The next four have values from -1 to 1, or to 2 in Q2_0, whose scale so changes its sign.
    void read_q1_0() {
        set_units(f16_at(0));
        for (int i = 0; i < kCodedSize; i++) group.codes[i] = 1 + 2 * (word_at(2 + 4 * part, 4) >> i & 1);
    }

    void read_q2_0() {
        set_units(-f16_at(0));
        for (int i = 0; i < kCodedSize; i++) group.codes[i] = ~block[2 + 8 * part + i / 4] >> i % 4 * 2 & 3;
    }

    // A byte is a fraction with five digits in base 3.
    void read_tq1_0() {
        constexpr int kPowers[] = {1, 3, 9, 27, 81};
        set_units(f16_at(52));
        for (int i = 0, at = part * kCodedSize; i < kCodedSize; i++, at++) {
            const int first = at < 160 ? 0 : at < 240 ? 160 : 240, run = at < 160 ? 32 : at < 240 ? 16 : 4;
            const uint8_t rest = block[first / 5 + (at - first) % run] * kPowers[(at - first) / run];
            group.codes[i] = 1 + (rest * 3 >> 8);
        }
    }

    void read_tq2_0() {
        set_units(f16_at(64));
        add_bits(part / 4 * 32, part % 4 * 2, 2, 0);
        for (uint8_t& code : group.codes) code = (code + 1) & 3;
    }

    // The IQ1 to IQ3 types take each run of 8 from a grid, as one entry or two. Scales are odd.
    void set_odd_multiples(int first, int second) { set_multiples(2 * first + 1, 2 * second + 1); }

    // Of 8 signs, an even number are negative.
    static int with_parity(int signs) { return (signs & 127) | __builtin_parity(signs & 127) << 7; }

    // `flags` give each code its third bit: a sign, or in IQ1 the sign of a small shift.
    void set_run(int run, int index, int flags) {
        for (int i = 0; i < 8; i++)
            group.codes[8 * run + i] = (grid->entries[index] >> 2 * i & 3) | (flags >> i & 1) << 2;
    }

    void set_quad(int quad, int index, int signs) {
        group.grid_indices[quad] = index;
        for (int i = 0; i < 4; i++) {
            const int magnitude = grid->entries[index] >> kGridShifts[i] & 7;
            group.codes[4 * quad + i] = magnitude | (signs >> (quad % 2 * 4 + i) & 1) << 3;
        }
    }

    void read_iq1_s() {
        const int high = word_at(34 + 2 * part, 2);
        set_units(f16_at(0) / 8), set_odd_multiples(high >> 12 & 7, high >> 12 & 7);
        for (int run = 0; run < 4; run++)
            set_run(run, block[2 + 4 * part + run] | (high >> 3 * run & 7) << 8, high >> 15 ? 255 : 0);
    }

    void read_iq1_m() {
        uint16_t bits = 0;
        for (int i = 0; i < 4; i++) bits |= block[49 + 2 * i] >> 4 << 4 * i;
        float unit;
        kernels.widen(&bits, Format::f16, 1, &unit);
        const int scales = word_at(48 + part / 2 * 2, 2) >> part % 2 * 6;
        set_units(unit / 8), set_odd_multiples(scales & 7, scales >> 3 & 7);
        for (int run = 0; run < 4; run++) {
            const int high = word_at(32 + 2 * part, 2) >> 4 * run;
            set_run(run, block[4 * part + run] | (high & 7) << 8, high & 8 ? 255 : 0);
        }
    }

    void read_iq2_xxs() {
        const uint32_t rest = word_at(6 + 8 * part, 4);
        set_units(f16_at(0) / 8), set_odd_multiples(rest >> 28, rest >> 28);
        for (int run = 0; run < 4; run++)
            set_run(run, block[2 + 8 * part + run], with_parity(rest >> 7 * run & 127));
    }

    void read_iq2_xs() {
        set_units(f16_at(0) / 8), set_odd_multiples(block[66 + part] & 15, block[66 + part] >> 4);
        for (int run = 0; run < 4; run++) {
            const int both = word_at(2 + 8 * part + 2 * run, 2);
            set_run(run, both & 511, with_parity(both >> 9));
        }
    }

    void read_iq2_s() {
        set_units(f16_at(0) / 8), set_odd_multiples(block[74 + part] & 15, block[74 + part] >> 4);
        for (int run = 0, at = 4 * part; run < 4; run++, at++)
            set_run(run, block[2 + at] | (block[66 + part] >> 2 * run & 3) << 8, block[34 + at]);
    }

    void read_iq3_xxs() {
        const uint32_t rest = word_at(66 + 4 * part, 4);
        set_units(f16_at(0) / 4), set_odd_multiples(rest >> 28, rest >> 28);
        for (int quad = 0; quad < 8; quad++)
            set_quad(quad, block[2 + 8 * part + quad], with_parity(rest >> quad / 2 * 7 & 127));
    }

    void read_iq3_s() {
        const int scale = block[106 + part / 2] >> part % 2 * 4 & 15;
        set_units(f16_at(0)), set_odd_multiples(scale, scale);
        for (int quad = 0; quad < 8; quad++) {
            const int index = block[2 + 8 * part + quad] | (block[66 + part] >> quad & 1) << 8;
            set_quad(quad, index, block[74 + 4 * part + quad / 2]);
        }
    }
};

namespace {

constexpr Levels kIq1 = {{-7, 1, 9, 0, -9, -1, 7}};
constexpr Levels kIq2 = {{8, 25, 43, 0, -8, -25, -43}};
constexpr Levels kIq3Xxs = {{4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}};
constexpr Levels kIq3S = {{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
constexpr Levels kIq4 = {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr Levels kFp4 = {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, true};

Grid grids[7];  // see `set_grid`

using M = Multiples;
using R = BlockReader;
constexpr Format kCoded = Format::coded;

}  // namespace

const std::vector<DataType>& data_types() {
    static const std::vector<DataType> types = {
        {"f32", 1, 4, Format::f32},
        {"f16", 1, 2, Format::f16},
        {"bf16", 1, 2, Format::bf16},
        {"dequantized", 1, 4, Format::f32},
        {"q4_0", 32, 18, kCoded, {4, false, false, M::f16}, &R::read_small},
        {"q4_1", 32, 20, kCoded, {4, false, true, M::f16}, &R::read_small},
        {"q5_0", 32, 22, kCoded, {5, false, false, M::f16}, &R::read_small},
        {"q5_1", 32, 24, kCoded, {5, false, true, M::f16}, &R::read_small},
        {"q8_0", 32, 34, kCoded, {8, false, false, M::f16}, &R::read_q8_0},
        {"u8_1", 32, 36, kCoded, {8, false, true, M::f16}, &R::read_u8_1},
        {"q2_k", 256, 84, kCoded, {2, true, true, M::nibbles, 3}, &R::read_q2_k},
        {"q3_k", 256, 110, kCoded, {3, true, false, M::bytes, 3}, &R::read_q3_k},
        {"q4_k", 256, 144, kCoded, {4, false, true, M::bytes, 3}, &R::read_q4_or_q5_k},
        {"q5_k", 256, 176, kCoded, {5, false, true, M::bytes, 3}, &R::read_q4_or_q5_k},
        {"q6_k", 256, 210, kCoded, {6, true, false, M::bytes, 3}, &R::read_q6_k},
        {"iq4_nl", 32, 18, kCoded, {4, false, false, M::f16, 0, &kIq4}, &R::read_small},
        {"iq4_xs", 256, 136, kCoded, {4, false, false, M::bytes, 3, &kIq4}, &R::read_iq4_xs},
        {"mxfp4", 32, 17, kCoded, {4, false, false, M::bf16, 0, &kFp4}, &R::read_mxfp4},
        {"q1_0", 128, 18, kCoded, {2, true, false, M::none, 2}, &R::read_q1_0},
        {"q2_0", 64, 18, kCoded, {2, true, false, M::none, 1}, &R::read_q2_0},
        {"tq1_0", 256, 54, kCoded, {2, true, false, M::none, 3}, &R::read_tq1_0},
        {"tq2_0", 256, 66, kCoded, {2, true, false, M::none, 3}, &R::read_tq2_0},
        {"iq1_s", 256, 50, kCoded, {3, true, false, M::bytes, 3, &kIq1}, &R::read_iq1_s, grids},
        {"iq1_m", 256, 56, kCoded, {3, true, false, M::bytes, 3, &kIq1}, &R::read_iq1_m, grids + 1},
        {"iq2_xxs", 256, 66, kCoded, {3, true, false, M::bytes, 3, &kIq2}, &R::read_iq2_xxs, grids + 2},
        {"iq2_xs", 256, 74, kCoded, {3, true, false, M::bytes, 3, &kIq2}, &R::read_iq2_xs, grids + 3},
        {"iq2_s", 256, 82, kCoded, {3, true, false, M::bytes, 3, &kIq2}, &R::read_iq2_s, grids + 4},
        {"iq3_xxs", 256, 98, kCoded, {4, false, false, M::f16, 0, &kIq3Xxs, grids + 5},
         &R::read_iq3_xxs, grids + 5},
        {"iq3_s", 256, 110, kCoded, {4, false, false, M::bytes, 3, &kIq3S, grids + 6},
         &R::read_iq3_s, grids + 6},
    };
    return types;
}

CodedGroup read_block(const Kernels& kernels, const uint8_t* block, const DataType& type, int part) {
    BlockReader reader = {kernels, block, part, type.coding, type.grid};
    (reader.*type.read_group)();
    return reader.group;
}

}  // namespace treadle
