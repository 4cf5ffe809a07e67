/* Winograd's F(4, 3) for 3 x 3 x 3 and 1 x 3 x 3 convolutions of stride 1 that keep the size (Lavin and Gray 2016).
 *
 * Along each axis, six inputs and three taps are each transformed to six points. These are multiplied point by point,
 * and the products are transformed to four outputs. In 3D that takes an eighth of the multiplications. Summed over
 * channels, each point is a small matrix product. The channel counts must be whole panels.
 */
#include "convolution.h"

/* The points are 0, A, -A, B, -B and infinity. With A * B = 1, rounding errors are far smaller than with 1 and 2. */
#define A (2.0f / 3)
#define B 1.5f
#define A2 (A * A)
#define B2 (B * B)
#define SCALE_A (1 / (2 * A2 * (A2 - B2)))
#define SCALE_B (1 / (2 * B2 * (B2 - A2)))

#define TILES 12       /* Tiles that are transformed together, and stay in the cache. */
#define INPUT_GROUP 64 /* input channels at a time; with `group`, it keeps the work within the scratch memory */

static const panel zeros;

/* The transforms along one axis. Each reads and writes panels that lie `step` apart, and may work in place. */

INLINE void transform_inputs(const panel *const in[6], panel *out, int64_t step) {
    EACH_VECTOR {
        const vec d0 = in[0]->v[v], d1 = in[1]->v[v], d2 = in[2]->v[v];
        const vec d3 = in[3]->v[v], d4 = in[4]->v[v], d5 = in[5]->v[v];
        const vec even_a = d4 - B2 * d2, odd_a = d3 - B2 * d1;
        const vec even_b = d4 - A2 * d2, odd_b = d3 - A2 * d1;
        out[0].v[v] = d0 + d4 - (A2 + B2) * d2;
        out[step].v[v] = even_a + A * odd_a;
        out[2 * step].v[v] = even_a - A * odd_a;
        out[3 * step].v[v] = even_b + B * odd_b;
        out[4 * step].v[v] = even_b - B * odd_b;
        out[5 * step].v[v] = d1 + d5 - (A2 + B2) * d3;
    }
}

INLINE void transform_inputs_in_place(panel *p, int64_t step) {
    const panel *const in[6] = {p, p + step, p + 2 * step, p + 3 * step, p + 4 * step, p + 5 * step};
    transform_inputs(in, p, step);
}

INLINE void transform_taps(const panel *in, int64_t in_step, panel *out, int64_t step) {
    EACH_VECTOR {
        const vec g0 = in[0].v[v], g1 = in[in_step].v[v], g2 = in[2 * in_step].v[v];
        const vec even_a = SCALE_A * (g0 + A2 * g2), even_b = SCALE_B * (g0 + B2 * g2);
        out[0].v[v] = g0;
        out[step].v[v] = even_a + SCALE_A * A * g1;
        out[2 * step].v[v] = even_a - SCALE_A * A * g1;
        out[3 * step].v[v] = even_b + SCALE_B * B * g1;
        out[4 * step].v[v] = even_b - SCALE_B * B * g1;
        out[5 * step].v[v] = g2;
    }
}

INLINE void transform_products(const panel *in, panel *out, int64_t step) {
    EACH_VECTOR {
        const vec first = in[0].v[v], last = in[5 * step].v[v];
        const vec even_a = in[step].v[v] + in[2 * step].v[v], odd_a = in[step].v[v] - in[2 * step].v[v];
        const vec even_b = in[3 * step].v[v] + in[4 * step].v[v], odd_b = in[3 * step].v[v] - in[4 * step].v[v];
        out[0].v[v] = first + even_a + even_b;
        out[step].v[v] = A * odd_a + B * odd_b;
        out[2 * step].v[v] = A2 * even_a + B2 * even_b;
        out[3 * step].v[v] = last + A * A2 * odd_a + B * B2 * odd_b;
    }
}

/* The transpose of `transform_products`: from four values at the outputs' places to six points. */
INLINE void spread_outputs(const panel *const in[4], panel *out, int64_t step) {
    EACH_VECTOR {
        const vec y0 = in[0]->v[v], y1 = in[1]->v[v], y2 = in[2]->v[v], y3 = in[3]->v[v];
        const vec even_a = y0 + A2 * y2, odd_a = y1 + A2 * y3;
        const vec even_b = y0 + B2 * y2, odd_b = y1 + B2 * y3;
        out[0].v[v] = y0;
        out[step].v[v] = even_a + A * odd_a;
        out[2 * step].v[v] = even_a - A * odd_a;
        out[3 * step].v[v] = even_b + B * odd_b;
        out[4 * step].v[v] = even_b - B * odd_b;
        out[5 * step].v[v] = y3;
    }
}

INLINE void spread_outputs_in_place(panel *p, int64_t step) {
    const panel *const in[4] = {p, p + step, p + 2 * step, p + 3 * step};
    spread_outputs(in, p, step);
}

/* The transpose of `transform_taps`: from the gradients of six points to those of three taps. */
INLINE void collect_tap_gradients(const panel *in, int64_t in_step, panel *out, int64_t step) {
    EACH_VECTOR {
        const vec first = in[0].v[v], last = in[5 * in_step].v[v];
        const vec u1 = in[in_step].v[v], u2 = in[2 * in_step].v[v], u3 = in[3 * in_step].v[v],
                  u4 = in[4 * in_step].v[v];
        const vec even_a = SCALE_A * (u1 + u2), even_b = SCALE_B * (u3 + u4);
        out[0].v[v] = first + even_a + even_b;
        out[step].v[v] = SCALE_A * A * (u1 - u2) + SCALE_B * B * (u3 - u4);
        out[2 * step].v[v] = last + A2 * even_a + B2 * even_b;
    }
}

/* The transforms of whole tiles. `is_3d` is a constant wherever they are inlined. A tile's points lie in z, y, x order.
 */

#define POINTS (is_3d ? 216 : 36)
#define TILE_STEP (POINTS + 1) /* The spare panel keeps tiles out of each other's cache sets, and see `multiply`. */

struct tile {
    int64_t sample, z, y, x; /* of its first output voxel */
};

INLINE int64_t count_tiles(const struct convolution *job, int is_3d) {
    const int64_t *size = job->input_size;
    return job->samples * divide_up(size[0], is_3d ? 4 : 1) * divide_up(size[1], 4) * divide_up(size[2], 4);
}

INLINE struct tile find_tile(const struct convolution *job, int64_t index, int is_3d) {
    const int64_t across = divide_up(job->input_size[2], 4);
    const int64_t down = divide_up(job->input_size[1], 4);
    const int64_t deep = divide_up(job->input_size[0], is_3d ? 4 : 1);
    const int64_t slab = index / across / down;
    return (struct tile){slab / deep, slab % deep * (is_3d ? 4 : 1), index / across % down * 4, index % across * 4};
}

/* Returns the index of a row's first voxel, or -1 if the row lies outside the image. */
INLINE int64_t find_row(const struct convolution *job, int64_t sample, int64_t z, int64_t y) {
    const int64_t *size = job->input_size;
    return z < 0 || z >= size[0] || y < 0 || y >= size[1] ? -1 : ((sample * size[0] + z) * size[1] + y) * size[2];
}

/* Points `found` at `count` voxels of a row, from `x` on, and at zeros for those outside the image. */
INLINE void find_voxels(const panel **found, int count, const float *values, int64_t channels, int64_t row, int64_t x,
                        int64_t length) {
    if (row >= 0 && x >= 0 && x + count <= length) {
        UNROLL
        for (int i = 0; i < count; i++) found[i] = (const panel *)(values + (row + x + i) * channels);
        UNROLL
        for (int i = 0; i < 4; i++) prefetch(values, (row + x + count + i) * channels);
        return;
    }
    UNROLL
    for (int i = 0; i < count; i++) {
        const int is_inside = row >= 0 && x + i >= 0 && x + i < length;
        found[i] = is_inside ? (const panel *)(values + (row + x + i) * channels) : &zeros;
    }
}

INLINE void load_inputs(const struct convolution *job, struct tile at, int64_t channel, panel *points, int is_3d) {
    const int is_second = channel >= job->split;
    const float *values = is_second ? job->second + (channel - job->split) : job->input + channel;
    const int64_t channels = is_second ? job->channels - job->split : job->split;
    for (int z = 0; z < (is_3d ? 6 : 1); z++) {
        for (int y = 0; y < 6; y++) {
            const int64_t row = find_row(job, at.sample, at.z + z - is_3d, at.y + y - 1);
            const panel *in[6];
            find_voxels(in, 6, values, channels, row, at.x - 1, job->input_size[2]);
            transform_inputs(in, points + 36 * z + 6 * y, 1);
        }
        for (int x = 0; x < 6; x++) transform_inputs_in_place(points + 36 * z + x, 6);
    }
    for (int i = 0; is_3d && i < 36; i++) transform_inputs_in_place(points + i, 36);
}

INLINE void load_partners(const struct convolution *job, struct tile at, int64_t channel, panel *points, int is_3d) {
    for (int z = 0; z < (is_3d ? 4 : 1); z++) {
        for (int y = 0; y < 4; y++) {
            const int64_t row = find_row(job, at.sample, at.z + z, at.y + y);
            const panel *in[4];
            find_voxels(in, 4, job->partner + channel, job->width, row, at.x, job->input_size[2]);
            spread_outputs(in, points + 36 * z + 6 * y, 1);
        }
        for (int x = 0; x < 6; x++) spread_outputs_in_place(points + 36 * z + x, 6);
    }
    for (int i = 0; is_3d && i < 36; i++) spread_outputs_in_place(points + i, 36);
}

INLINE void store_outputs(const struct convolution *job, struct tile at, int64_t channel, panel *points,
                          const float *bias, const float *addend, float slope, int is_3d) {
    const int64_t width = job->width;
    const int64_t count = min(4, job->input_size[2] - at.x);
    for (int i = 0; is_3d && i < 36; i++) transform_products(points + i, points + i, 36);
    for (int z = 0; z < (is_3d ? 4 : 1); z++) {
        for (int x = 0; x < 6; x++) transform_products(points + 36 * z + x, points + 36 * z + x, 6);
        for (int y = 0; y < 4; y++) {
            const int64_t row = find_row(job, at.sample, at.z + z, at.y + y);
            if (row < 0) break;
            panel line[4];
            transform_products(points + 36 * z + 6 * y, line, 1);
            UNROLL
            for (int x = 0; x < 4; x++) {
                if (x >= count) break;
                const int64_t index = (row + at.x + x) * width + channel;
                prefetch(job->output, index + 4 * width);
                store_output(job->output + index, line + x, bias ? bias + channel : 0, addend ? addend + index : 0,
                             slope);
            }
        }
    }
}

/* Transforms one panel of kernels, whose taps lie `in_step` apart, to points that lie `step` apart. */
INLINE void transform_kernels(const panel *in, int64_t in_step, panel *out, int64_t step, int is_3d) {
    panel points[108];
    for (int z = 0; z < (is_3d ? 3 : 1); z++) {
        panel *plane = points + 36 * z;
        for (int y = 0; y < 3; y++) transform_taps(in + (9 * z + 3 * y) * in_step, in_step, plane + 6 * y, 1);
        for (int x = 0; x < 6; x++)
            transform_taps(plane + x, 6, is_3d ? plane + x : out + x * step, is_3d ? 6 : 6 * step);
    }
    for (int i = 0; is_3d && i < 36; i++) transform_taps(points + i, 36, out + i * step, 36 * step);
}

/* The transpose of `transform_kernels`. */
INLINE void collect_kernel_gradients(const panel *in, int64_t in_step, panel *out, int64_t step, int is_3d) {
    panel points[108];
    for (int i = 0; is_3d && i < 36; i++) collect_tap_gradients(in + i * in_step, 36 * in_step, points + i, 36);
    for (int z = 0; z < (is_3d ? 3 : 1); z++) {
        panel *plane = points + 36 * z;
        for (int x = 0; x < 6; x++)
            collect_tap_gradients(is_3d ? plane + x : in + x * in_step, is_3d ? 6 : 6 * in_step, plane + x, 6);
        for (int y = 0; y < 3; y++) collect_tap_gradients(plane + 6 * y, 1, out + (9 * z + 3 * y) * step, step);
    }
}

/* What a thread holds while it works on one group of input channels and one of output channels. */
struct work {
    int64_t first_input, in_panels;
    int64_t first_output, out_panels;
    int64_t point_step; /* in `kernels` and `totals` */
    panel *block;    /* (panels, TILES, TILE_STEP): the inputs, from each tile's second place on; then the products */
    panel *kernels;  /* (POINTS, out_panels, inputs) */
    panel *partners; /* (out_panels, TILES, TILE_STEP) */
    panel *totals;   /* the gradient of `kernels` */
};

/* Multiplies one point of a block's inputs by the kernels. The products overwrite the inputs of the point before. */
INLINE void multiply(const struct work *work, int64_t tiles, int point, int64_t out, int span, int is_3d) {
    const int64_t inputs = work->in_panels * PANEL;
    for (int64_t first = 0; first < tiles; first += ROWS) {
        const panel *factors = work->kernels + point * work->point_step + out * inputs;
        panel *rows = work->block + first * TILE_STEP + point;
        panel sums[ROWS][SPAN] = {0};
        for (int64_t in = 0; in < work->in_panels; in++) {
            const float *numbers = (const float *)(rows + in * TILES * TILE_STEP + 1);
            UNROLL_BY_4
            for (int c = 0; c < PANEL; c++, factors++)
                add_outer_product(sums, ROWS, numbers + c, TILE_STEP * PANEL, span, factors, factors + inputs);
        }
        EACH_SUM(ROWS, span) copy_panel(rows + ((out + p) * TILES + row) * TILE_STEP, &sums[row][p]);
    }
}

/* Adds the product of one point of a block's inputs and its partners to the totals. */
INLINE void multiply_partners(const struct work *work, int64_t tiles, int point, int64_t out, int span, int is_3d) {
    const int64_t inputs = work->in_panels * PANEL;
    for (int64_t c = 0; c < inputs; c += PANEL_ROWS) {
        panel *totals = work->totals + point * work->point_step + out * inputs + c;
        const panel *factors = work->partners + out * TILES * TILE_STEP + point;
        const float *numbers = (const float *)(work->block + c / PANEL * TILES * TILE_STEP + point + 1) + c % PANEL;
        panel sums[PANEL_ROWS][SPAN];
        EACH_SUM(PANEL_ROWS, span) copy_panel(&sums[row][p], totals + p * inputs + row);
        UNROLL_BY_4
        for (int64_t i = 0; i < tiles; i++, numbers += TILE_STEP * PANEL, factors += TILE_STEP)
            add_outer_product(sums, PANEL_ROWS, numbers, 1, span, factors, factors + TILES * TILE_STEP);
        EACH_SUM(PANEL_ROWS, span) copy_panel(totals + p * inputs + row, &sums[row][p]);
    }
}

/* Takes both products of every point, for `span` panels of outputs at a time. */
INLINE void multiply_points(const struct work *work, int64_t tiles, int has_partners, int span, int is_3d) {
    for (int point = 0; point < POINTS; point++)
        for (int64_t out = 0; out < work->out_panels; out += span) {
            multiply(work, tiles, point, out, span, is_3d);
            if (has_partners) multiply_partners(work, tiles, point, out, span, is_3d);
        }
}

INLINE void convolve_block(const struct convolution *job, const struct work *work, int64_t first, int64_t tiles,
                           int is_3d) {
    struct tile places[TILES];
    for (int64_t i = 0; i < divide_up(tiles, ROWS) * ROWS; i++) {
        places[i] = find_tile(job, first + min(i, tiles - 1), is_3d);
        for (int64_t in = 0; in < work->in_panels; in++) {
            panel *points = work->block + (in * TILES + i) * TILE_STEP + 1;
            load_inputs(job, places[i], work->first_input + in * PANEL, points, is_3d);
        }
        for (int64_t out = 0; job->partner && out < work->out_panels; out++) {
            panel *points = work->partners + (out * TILES + i) * TILE_STEP;
            load_partners(job, places[i], work->first_output + out * PANEL, points, is_3d);
        }
    }

    if (work->out_panels % SPAN) multiply_points(work, tiles, job->partner != 0, 1, is_3d);
    else multiply_points(work, tiles, job->partner != 0, SPAN, is_3d);

    /* Later groups of inputs add to the output, and the last applies the activation. */
    const float *bias = work->first_input ? 0 : job->bias;
    const float *addend = work->first_input ? job->output : job->addend;
    const float slope = work->first_input + INPUT_GROUP < job->channels ? 1 : job->slope;
    for (int64_t i = 0; i < tiles; i++)
        for (int64_t out = 0; out < work->out_panels; out++) {
            panel *points = work->block + (out * TILES + i) * TILE_STEP;
            store_outputs(job, places[i], work->first_output + out * PANEL, points, bias, addend, slope, is_3d);
        }
}

INLINE void convolve_groups(const struct convolution *job, int64_t item, int64_t first_input, int is_3d) {
    const struct share share = find_share(job, item, count_tiles(job, is_3d));
    const int64_t first_output = share.first_output;
    const int64_t inputs = min(INPUT_GROUP, job->channels - first_input);
    struct work work = {first_input, inputs / PANEL, first_output, share.outputs / PANEL};
    work.point_step = work.out_panels * inputs + 1;
    work.block = get_scratch();
    work.kernels = work.block + max(work.in_panels, work.out_panels) * TILES * TILE_STEP;
    work.partners = work.kernels + POINTS * work.point_step;
    work.totals = work.partners + work.out_panels * TILES * TILE_STEP;

    for (int64_t out = 0; out < work.out_panels; out++) {
        const panel *taps =
            (panel *)job->packed + (first_output / PANEL + out) * job->taps * job->channels + first_input;
        for (int64_t c = 0; c < inputs; c++)
            transform_kernels(taps + c, job->channels, work.kernels + out * inputs + c, work.point_step, is_3d);
    }
    if (job->partner) memset(work.totals, 0, POINTS * work.point_step * sizeof(panel));

    for (int64_t first = share.start; first < share.stop; first += TILES)
        convolve_block(job, &work, first, min(TILES, share.stop - first), is_3d);

    /* The forward convolution has its taps in reverse, so they are stored from the last. */
    const int64_t panels = job->width / PANEL;
    for (int64_t out = 0; job->partner && out < work.out_panels; out++)
        for (int64_t c = 0; c < inputs; c++) {
            const int64_t last_tap = (share.range * job->channels + first_input + c + 1) * job->taps - 1;
            panel *taps = (panel *)job->weight_gradient + last_tap * panels + first_output / PANEL + out;
            collect_kernel_gradients(work.totals + out * inputs + c, work.point_step, taps, -panels, is_3d);
        }
}

/* An item is a group of output channels and a range of tiles.
 *
 * The backward pass is the transposed convolution of the output's gradient. Given the forward pass's input as
 * `partner`, it also gives the weights' gradient, which needs the same transformed tiles. */
EXPORT void winograd_convolve(int64_t begin, int64_t end, const struct convolution *shared) {
    const struct convolution job = *shared;
    for (int64_t item = begin; item < end; item++)
        for (int64_t first_input = 0; first_input < job.channels; first_input += INPUT_GROUP) {
            if (job.taps == 27) convolve_groups(&job, item, first_input, 1);
            else convolve_groups(&job, item, first_input, 0);
        }
}
