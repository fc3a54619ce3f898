/* Sums in as few bits as they need, for the wire. expert.proto describes the format.
 *
 * Each block has a width of its own, so one massive activation widens only its neighbours. */
#include <string.h>

#include "kernels.h"

enum {
    RUN = 32,       /* sums that share a width; so many always fill whole bytes */
    MOST_BITS = 56, /* with up to 7 bits before it, a sum then lies within one word */
    COUNT_BYTES = 4
};

static size_t run_length(size_t count, size_t first) {
    return count - first < RUN ? count - first : RUN;
}

static size_t header_bytes(size_t count) { return COUNT_BYTES + (count + RUN - 1) / RUN; }

size_t lk_pack_sums(const int64_t *sums, uint32_t count, uint8_t *packed) {
    memcpy(packed, &count, COUNT_BYTES);
    uint8_t *widths = packed + COUNT_BYTES, *out = packed + header_bytes(count);
    for (size_t first = 0; first < count; first += RUN) {
        size_t length = run_length(count, first);
        uint64_t zigzags[RUN], any = 0;
        for (size_t i = 0; i < length; i++) {
            int64_t sum = sums[first + i];
            any |= zigzags[i] = ((uint64_t)sum << 1) ^ (uint64_t)(sum >> 63);
        }
        unsigned width = any ? 64 - (unsigned)__builtin_clzll(any) : 0;
        if (width > MOST_BITS) return 0;
        *widths++ = (uint8_t)width;

        /* Each store writes a whole word, and the next begins at its first unfinished byte. */
        uint64_t word = 0;
        unsigned filled = 0;
        for (size_t i = 0; i < length; i++) {
            word |= zigzags[i] << filled;
            memcpy(out, &word, sizeof word);
            filled += width;
            out += filled / 8;
            word >>= filled & ~7u;
            filled %= 8;
        }
        out += filled > 0;
    }
    return (size_t)(out - packed);
}

static int are_packed_sums(const uint8_t *packed, size_t size, uint32_t count) {
    size_t expected = header_bytes(count);
    if (size < expected || memcmp(packed, &count, COUNT_BYTES)) return 0;
    for (size_t first = 0; first < count; first += RUN) {
        unsigned width = packed[COUNT_BYTES + first / RUN];
        if (width > MOST_BITS) return 0;
        expected += (run_length(count, first) * width + 7) / 8;
    }
    return size == expected;
}

int lk_unpack_sums(const uint8_t *packed, size_t size, uint32_t count, int64_t *sums) {
    if (!are_packed_sums(packed, size, count)) return 0;
    size_t at = header_bytes(count);
    for (size_t first = 0; first < count; first += RUN) {
        size_t length = run_length(count, first), width = packed[COUNT_BYTES + first / RUN];
        size_t run_bytes = (length * width + 7) / 8;
        const uint8_t *in = packed + at;
        uint8_t padded[RUN * MOST_BITS / 8 + sizeof(uint64_t)];
        if (size - at < run_bytes + sizeof(uint64_t)) { /* a whole word would reach past the end */
            memset(padded, 0, sizeof padded);
            in = memcpy(padded, in, run_bytes);
        }
        uint64_t mask = ((uint64_t)1 << width) - 1;
        for (size_t i = 0; i < length; i++) {
            uint64_t word;
            memcpy(&word, in + i * width / 8, sizeof word);
            uint64_t zigzag = (word >> (i * width % 8)) & mask;
            sums[first + i] = (int64_t)((zigzag >> 1) ^ -(zigzag & 1));
        }
        at += run_bytes;
    }
    return 1;
}
