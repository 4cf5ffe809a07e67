/* Two loops for kernels.py to time: the most arithmetic that a core can do, and Winograd's matrix products. */
#include "winograd.c"

#define SUMS 12 /* independent of each other, which keeps every unit busy */

/* Does nothing but multiply and add in registers, and returns the number of operations. */
EXPORT double run_peak(int64_t rounds, float factor) {
    vec sums[SUMS];
    UNROLL
    for (int i = 0; i < SUMS; i++) sums[i] = (vec){0} + (float)i;
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
    }
    UNROLL
    for (int i = 0; i < SUMS; i++) get_scratch()[i].v[0] = sums[i];
    return 2.0 * rounds * SUMS * LANES;
}

/* Multiplies blocks of 3D tiles as a layer of that many channels does, and returns the number of operations. */
EXPORT double run_products(int64_t rounds, int64_t channels) {
    const int is_3d = 1;
    struct work work = {0, channels / PANEL, 0, channels / PANEL};
    work.point_step = work.out_panels * channels + 1;
    work.block = memset(get_scratch(), 0, SCRATCH_PANELS * sizeof(panel));
    work.kernels = work.block + work.in_panels * TILES * TILE_STEP;
    for (int64_t round = 0; round < rounds; round++) multiply_points(&work, TILES, 0, SPAN, is_3d);
    return 2.0 * rounds * POINTS * TILES * channels * channels;
}
