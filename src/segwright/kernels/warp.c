/* Trilinear sampling of volumes, as PyTorch's `grid_sample` with zero padding and without `align_corners`. */
#include "vectors.h"

/* `_WarpJob` in warp.py has the same fields. Unlike elsewhere, the channels come first. */
struct warp {
    const float *input; /* (samples, channels, *size) */
    const float *grid;  /* (samples, slices, points, 3): x, y and z, from -1 to 1 */
    float *output;      /* (samples, channels, slices, points) */
    int64_t channels;
    int64_t size[3];
    int64_t slices;
    int64_t points;
};

#define CHUNK 64 /* points at a time */

/* For each point, the two voxels on either side of it along one axis. One that lies outside has a weight of 0. */
struct neighbours {
    int32_t low[CHUNK], high[CHUNK];
    float low_weight[CHUNK], high_weight[CHUNK];
};

INLINE void find_neighbours(const float *positions, int64_t count, int32_t size, int32_t step,
                            struct neighbours *found) {
    float exact[CHUNK];
    for (int64_t i = 0; i < CHUNK; i++) exact[i] = positions[3 * min(i, count - 1)];
    for (int i = 0; i < CHUNK; i += LANES) {
        const vec position = ((AT(exact + i) + 1) * (float)size - 1) / 2;
        const mask is_near = (position > -1) & (position < (float)size);
        const vec near = (vec)(is_near & (mask)position);
        const mask low = __builtin_convertvector(near, mask) + (near < 0); /* true is -1 */
        const vec fraction = near - __builtin_convertvector(low, vec);
        const mask has_low = is_near & (low >= 0);
        const mask has_high = is_near & (low + 1 < size);
        *(mask *)(found->low + i) = has_low & (low * step);
        *(mask *)(found->high + i) = has_high & ((low + 1) * step);
        AT(found->low_weight + i) = (vec)(has_low & (mask)(1 - fraction));
        AT(found->high_weight + i) = (vec)(has_high & (mask)fraction);
    }
}

INLINE float interpolate_line(const float *line, const struct neighbours *x, int64_t i) {
    return line[x->low[i]] * x->low_weight[i] + line[x->high[i]] * x->high_weight[i];
}

INLINE float interpolate_slice(const float *slice, const struct neighbours *y, const struct neighbours *x, int64_t i) {
    return interpolate_line(slice + y->low[i], x, i) * y->low_weight[i] +
           interpolate_line(slice + y->high[i], x, i) * y->high_weight[i];
}

/* An item is a sample and a slice of the output. */
EXPORT void warp(int64_t begin, int64_t end, const struct warp *shared) {
    const struct warp job = *shared;
    const int64_t voxels = job.size[0] * job.size[1] * job.size[2];
    for (int64_t item = begin; item < end; item++)
        for (int64_t first = 0; first < job.points; first += CHUNK) {
            const int64_t count = min(CHUNK, job.points - first);
            const float *positions = job.grid + (item * job.points + first) * 3;
            struct neighbours x, y, z;
            find_neighbours(positions, count, job.size[2], 1, &x);
            find_neighbours(positions + 1, count, job.size[1], job.size[2], &y);
            find_neighbours(positions + 2, count, job.size[0], job.size[1] * job.size[2], &z);
            for (int64_t c = 0; c < job.channels; c++) {
                const int64_t channel = item / job.slices * job.channels + c;
                const float *volume = job.input + channel * voxels;
                float *output = job.output + (channel * job.slices + item % job.slices) * job.points + first;
                for (int64_t i = 0; i < count; i++)
                    output[i] = interpolate_slice(volume + z.low[i], &y, &x, i) * z.low_weight[i] +
                                interpolate_slice(volume + z.high[i], &y, &x, i) * z.high_weight[i];
            }
        }
}
