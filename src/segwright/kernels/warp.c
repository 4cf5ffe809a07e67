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

/* The two voxels on either side of a point along one axis. One that lies outside has a weight of 0. */
struct neighbours {
    int64_t index[2];
    float weight[2];
};

INLINE struct neighbours find_neighbours(float position, int64_t size) {
    const float exact = ((position + 1) * size - 1) / 2;
    if (!(exact > -1 && exact < size)) return (struct neighbours){{0, 0}, {0, 0}};
    const float below = __builtin_floorf(exact);
    const int64_t low = below;
    return (struct neighbours){{max(low, 0), min(low + 1, size - 1)},
                               {low < 0 ? 0 : below + 1 - exact, low + 1 < size ? exact - below : 0}};
}

INLINE float interpolate(const float *line, struct neighbours x) {
    return line[x.index[0]] * x.weight[0] + line[x.index[1]] * x.weight[1];
}

/* An item is a sample and a slice of the output. */
EXPORT void warp(int64_t begin, int64_t end, const struct warp *shared) {
    const struct warp job = *shared;
    const int64_t voxels = job.size[0] * job.size[1] * job.size[2];
    for (int64_t item = begin; item < end; item++) {
        const int64_t first_channel = item / job.slices * job.channels;
        float *output = job.output + (first_channel * job.slices + item % job.slices) * job.points;
        for (int64_t point = 0; point < job.points; point++) {
            const float *position = job.grid + (item * job.points + point) * 3;
            const struct neighbours x = find_neighbours(position[0], job.size[2]);
            const struct neighbours y = find_neighbours(position[1], job.size[1]);
            const struct neighbours z = find_neighbours(position[2], job.size[0]);
            for (int64_t c = 0; c < job.channels; c++) {
                const float *volume = job.input + (first_channel + c) * voxels;
                float value = 0;
                UNROLL for (int i = 0; i < 2; i++) {
                    const float *slice = volume + z.index[i] * job.size[1] * job.size[2];
                    const float near = interpolate(slice + y.index[0] * job.size[2], x);
                    const float far = interpolate(slice + y.index[1] * job.size[2], x);
                    value += z.weight[i] * (near * y.weight[0] + far * y.weight[1]);
                }
                output[c * job.slices * job.points + point] = value;
            }
        }
    }
}
