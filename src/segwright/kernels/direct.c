/* Convolutions of any kernel, stride and channel count, also transposed, as matrix products.
 *
 * The input voxels under the kernel make a row for each output voxel, a few rows at a time. They are read through
 * pointers (Dukhan 2019), or else copied (im2col).
 */
#include "convolution.h"

#define BLOCK 24 /* rows at a time; `MAX_ROW_LENGTH` in convolution.py keeps them within the scratch memory */
#define QUAD 4
#define MAX_CHANNELS 2048 /* Wider voxels are copied. */

struct position {
    int64_t sample, z, y, x;
};

/* A block of rows. Each is made of `runs` runs of values, which may lie anywhere. */
struct rows {
    const float *(*starts)[BLOCK]; /* (runs, BLOCK) */
    int64_t runs;
    int64_t run_length;
};

/* Puts the weights in the order in which the matrix products read them. An item is a panel and a tap. */
EXPORT void pack_weights(int64_t begin, int64_t end, const struct convolution *shared) {
    const struct convolution job = *shared;
    const int64_t width_step = job.weight_steps[0];
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item / job.taps * PANEL;
        const int64_t count = min(PANEL, job.width - first);
        const float *source = job.weights + first * width_step + job.tap_order[item % job.taps] * job.weight_steps[2];
        float *target = job.packed + item * job.channels * PANEL;
        for (int64_t c = 0; c < job.channels; c++, source += job.weight_steps[1], target += PANEL) {
            if (count == PANEL && width_step == 1) {
                copy_panel((panel *)target, (const panel *)source);
                continue;
            }
            UNROLL
            for (int k = 0; k < PANEL; k++) target[k] = k < count ? source[k * width_step] : 0;
        }
    }
}

/* Returns the number of positions of the kernel along an axis. */
INLINE int64_t count_positions(const struct convolution *job, int axis) {
    return divide_up(job->output_size[axis], job->output_step[axis]);
}

INLINE int64_t count_rows(const struct convolution *job) {
    return job->samples * count_positions(job, 0) * count_positions(job, 1) * count_positions(job, 2);
}

/* Lists `count` positions of the kernel, from the one with index `first` on. */
INLINE void list_positions(const struct convolution *job, int64_t first, int64_t count, struct position *positions) {
    const int64_t deep = count_positions(job, 0), down = count_positions(job, 1), across = count_positions(job, 2);
    const int64_t slice = first / across / down;
    struct position at = {slice / deep, slice % deep, first / across % down, first % across};
    for (int64_t i = 0; i < count; i++) {
        positions[i] = at;
        if (++at.x < across) continue;
        at.x = 0;
        if (++at.y < down) continue;
        at.y = 0;
        if (++at.z < deep) continue;
        at.z = 0;
        at.sample++;
    }
}

/* Returns the distance between copied rows: whole panels, with room for an overrun, and odd for the cache's sake. */
INLINE int64_t find_row_step(int64_t length) { return (divide_up(length + QUAD, PANEL) | 1) * PANEL; }

/* Copies `count` values four at a time, so it reads and writes up to three too many. */
INLINE void copy_quads(float *target, const float *source, int64_t count) {
    memcpy(target, source, QUAD * sizeof(float));
    for (int64_t i = QUAD; i < count; i += QUAD) {
        memcpy(target + i, source + i, QUAD * sizeof(float));
        __asm__(""); /* or the compiler calls memcpy, which takes longer than the copy */
    }
}

/* Returns the input voxel under the kernel's first tap. It may lie outside the image. */
INLINE struct position find_corner(const struct convolution *job, const struct phase *phase, struct position at) {
    const int64_t *step = job->input_step;
    const int64_t *origin = phase->origin;
    return (struct position){at.sample, at.z * step[0] + origin[0], at.y * step[1] + origin[1],
                             at.x * step[2] + origin[2]};
}

INLINE int64_t find_input(const struct convolution *job, struct position at) {
    const int64_t *size = job->input_size;
    return (((at.sample * size[0] + at.z) * size[1] + at.y) * size[2] + at.x) * job->channels;
}

INLINE int is_inside(const struct convolution *job, const int64_t *kernel, struct position corner) {
    const int64_t *size = job->input_size;
    const int64_t room =
        (size[0] - kernel[0] - corner.z) | (size[1] - kernel[1] - corner.y) | (size[2] - kernel[2] - corner.x);
    return (room | corner.z | corner.y | corner.x) >= 0;
}

/* Copies the voxels under a kernel that reaches beyond the image, with zeros for those outside. */
static void gather_at_border(const struct convolution *job, const int64_t *kernel, struct position corner, float *row) {
    const int64_t *size = job->input_size;
    const int64_t run = kernel[2] * job->channels;
    const int64_t low = max(-corner.x, 0) * job->channels;
    const int64_t high = min(size[2] - corner.x, kernel[2]) * job->channels;
    memset(row, 0, kernel[0] * kernel[1] * run * sizeof(float));
    for (int64_t z = max(corner.z, 0); low < high && z < min(corner.z + kernel[0], size[0]); z++)
        for (int64_t y = max(corner.y, 0); y < min(corner.y + kernel[1], size[1]); y++) {
            const int64_t start = (((corner.sample * size[0] + z) * size[1] + y) * size[2] + corner.x) * job->channels;
            float *target = row + ((z - corner.z) * kernel[1] + y - corner.y) * run;
            memcpy(target + low, job->input + (start + low), (high - low) * sizeof(float));
        }
}

/* Copies the voxels under the kernel at each position into the scratch memory, as rows of one run. */
static struct rows copy_rows(const struct convolution *shared, const struct phase *phase,
                             const struct position *positions, int64_t count) {
    const struct convolution job = *shared;
    const struct phase p = *phase;
    const int64_t *size = job.input_size;
    const int64_t run = p.kernel[2] * job.channels;
    const int64_t line = size[2] * job.channels;
    const int64_t reach = ((p.kernel[0] - 1) * size[1] + p.kernel[1] - 1) * line + run + QUAD;
    const int64_t last_start = job.samples * size[0] * size[1] * line - reach;
    const struct rows rows = {(void *)get_scratch(), 1, p.kernel[0] * p.kernel[1] * run};
    float *copies = (float *)(rows.starts + 1);
    for (int64_t i = 0; i < count; i++) {
        const struct position corner = find_corner(&job, &p, positions[i]);
        const int64_t start = find_input(&job, corner);
        float *target = copies + i * find_row_step(rows.run_length);
        rows.starts[0][i] = target;
        if (!is_inside(&job, p.kernel, corner) || start > last_start) {
            gather_at_border(&job, p.kernel, corner, target);
            continue;
        }
        for (int64_t dz = 0; run && dz < p.kernel[0]; dz++)
            for (int64_t dy = 0; dy < p.kernel[1]; dy++, target += run)
                copy_quads(target, job.input + start + (dz * size[1] + dy) * line, run);
    }
    for (int64_t i = count; i < BLOCK; i++) rows.starts[0][i] = copies;
    return rows;
}

/* Points at the voxel under each tap, as rows of a run for each tap. Those outside the image are a voxel of zeros. */
static struct rows point_at_rows(const struct convolution *shared, const struct phase *phase,
                                 const struct position *positions, int64_t count) {
    static const float zeros[MAX_CHANNELS];
    const struct convolution job = *shared;
    const int64_t *size = job.input_size;
    const int64_t *kernel = phase->kernel;
    const struct rows rows = {(void *)get_scratch(), kernel[0] * kernel[1] * kernel[2], job.channels};
    int64_t corners[3][BLOCK];
    uintptr_t addresses[BLOCK];
    for (int64_t i = 0; i < BLOCK; i++) {
        const struct position corner = find_corner(&job, phase, positions[min(i, count - 1)]);
        corners[0][i] = corner.z;
        corners[1][i] = corner.y;
        corners[2][i] = corner.x;
        addresses[i] = (uintptr_t)job.input + find_input(&job, corner) * sizeof(float);
    }
    const int64_t next_block = BLOCK * job.input_step[2] * job.channels;
    int64_t tap = 0;
    for (int64_t dz = 0; dz < kernel[0]; dz++)
        for (int64_t dy = 0; dy < kernel[1]; dy++)
            for (int64_t dx = 0; dx < kernel[2]; dx++, tap++) {
                const int64_t offset = find_input(&job, (struct position){0, dz, dy, dx}) * sizeof(float);
                for (int i = 0; i < BLOCK; i++) {
                    const int64_t z = corners[0][i] + dz, y = corners[1][i] + dy, x = corners[2][i] + dx;
                    const int is_outside = (z | y | x | (size[0] - 1 - z) | (size[1] - 1 - y) | (size[2] - 1 - x)) < 0;
                    rows.starts[tap][i] = (const float *)(is_outside ? (uintptr_t)zeros : addresses[i] + offset);
                }
                for (int i = 0; i < BLOCK; i++) prefetch(rows.starts[tap][i], next_block);
            }
    return rows;
}

/* Returns the input of a block of positions. It is copied unless the runs are whole panels, or `is_any_run_fine`. */
INLINE struct rows find_rows(const struct convolution *job, const struct phase *phase, const struct position *positions,
                             int64_t count, int is_any_run_fine) {
    const int is_in_place = (is_any_run_fine || job->channels % PANEL == 0) && job->channels <= MAX_CHANNELS;
    return (is_in_place ? point_at_rows : copy_rows)(job, phase, positions, count);
}

/* Returns the index of the output voxel that a phase gives at a position, or -1 if that lies beyond the output. */
INLINE int64_t find_output(const struct convolution *job, const struct phase *phase, struct position at) {
    const int64_t *size = job->output_size;
    const int64_t z = at.z * job->output_step[0] + phase->offset[0];
    const int64_t y = at.y * job->output_step[1] + phase->offset[1];
    const int64_t x = at.x * job->output_step[2] + phase->offset[2];
    return z < size[0] && y < size[1] && x < size[2] ? ((at.sample * size[0] + z) * size[1] + y) * size[2] + x : -1;
}

/* Multiplies ROWS rows, from `top` on, by `span` panels of weights, which lie `step` apart. */
INLINE void multiply_rows(struct rows rows, int64_t top, const panel *weights, int64_t step, int span,
                          panel (*products)[SPAN]) {
    panel sums[ROWS][SPAN] = {0};
    for (int64_t run = 0; run < rows.runs; run++) {
        const float *starts[ROWS];
        UNROLL
        for (int row = 0; row < ROWS; row++) starts[row] = rows.starts[run][top + row];
        UNROLL_BY_4
        for (int64_t j = 0; j < rows.run_length; j++, weights++) {
            UNROLL
            for (int row = 0; row < ROWS; row++)
                add_outer_product(sums + row, 1, starts[row] + j, 0, span, weights, weights + step);
        }
    }
    EACH_SUM(ROWS, span) copy_panel(&products[row][p], &sums[row][p]);
}

/* It is not inlined, so that it has all the registers. */
static __attribute__((noinline)) void multiply_span(struct rows rows, int64_t top, const panel *weights, int64_t step,
                                                    int span, panel (*products)[SPAN]) {
    if (span == SPAN) multiply_rows(rows, top, weights, step, SPAN, products);
    else multiply_rows(rows, top, weights, step, 1, products);
}

/* Stores one panel of `count` output voxels, from the channel `out` on. */
INLINE void store_rows(const struct convolution *job, const int64_t *voxels, int64_t count, int64_t out,
                       const panel *products) {
    const int64_t width = job->width;
    const float slope = job->slope;
    const float *bias = job->bias ? job->bias + out : 0;
    const float *addend = job->addend;
    float *output = job->output;
    const int64_t next_block = BLOCK * job->output_step[2] * width;
    for (int64_t i = 0; i < count; i++, products += SPAN) {
        if (voxels[i] < 0) continue;
        const int64_t index = voxels[i] * width + out;
        prefetch(output, index + next_block);
        if (addend) prefetch(addend, index + next_block);
        if (out + PANEL <= width) {
            store_output(output + index, products, bias, addend ? addend + index : 0, slope);
            continue;
        }
        UNROLL
        for (int k = 0; k < PANEL; k++) {
            if (out + k == width) break;
            float value = ((const float *)products)[k];
            if (bias) value += bias[k];
            if (addend) value += addend[index + k];
            output[index + k] = slope == 1 || value > 0 ? value : value * slope;
        }
    }
}

static void convolve_block(const struct convolution *job, const struct phase *phase, struct share share,
                           const struct position *positions, int64_t count) {
    int64_t voxels[BLOCK];
    for (int64_t i = 0; i < count; i++) voxels[i] = find_output(job, phase, positions[i]);
    const struct rows rows = find_rows(job, phase, positions, count, job->taps == 1);
    const int64_t stop = share.first_output + share.outputs;
    const int64_t step = job->taps * job->channels;
    for (int64_t out = share.first_output; out < stop; out += SPAN * PANEL) {
        const int span = min(SPAN, divide_up(stop - out, PANEL));
        const panel *weights = (panel *)job->packed + out / PANEL * step + phase->first_tap * job->channels;
        for (int64_t top = 0; top < count; top += ROWS) {
            panel products[ROWS][SPAN];
            multiply_span(rows, top, weights, step, span, products);
            for (int p = 0; p < span; p++)
                store_rows(job, voxels + top, min(ROWS, count - top), out + p * PANEL, *products + p);
        }
    }
}

/* An item is a group of output channels and a range of the kernel's positions. */
EXPORT void direct_convolve(int64_t begin, int64_t end, const struct convolution *shared) {
    const struct convolution job = *shared;
    for (int64_t item = begin; item < end; item++) {
        const struct share share = find_share(&job, item, count_rows(&job));
        for (int64_t first = share.start; first < share.stop; first += BLOCK) {
            const int64_t count = min(BLOCK, share.stop - first);
            struct position positions[BLOCK];
            list_positions(&job, first, count, positions);
            for (int64_t phase = 0; phase < job.phase_count; phase++)
                convolve_block(&job, job.phases + phase, share, positions, count);
        }
    }
}

/* Adds the products of `outputs` channels of the output's gradient and `count` rows to the weights' gradient, for
 * `span` panels of the rows from the `first` on. */
INLINE void multiply_gradients(const float *gradients, int outputs, int64_t width, struct rows rows, int64_t count,
                               uint32_t first, int span, panel *totals, int64_t panels) {
    const uint32_t in_run = divide_up(rows.run_length, PANEL);
    const uint32_t last = first + span - 1;
    const float **firsts = rows.starts[first / in_run];
    const float **lasts = rows.starts[last / in_run];
    panel sums[ROWS][SPAN] = {0};
    UNROLL_BY_4
    for (int64_t i = 0; i < count; i++)
        add_outer_product(sums, outputs, gradients + i * width, 1, span, (const panel *)firsts[i] + first % in_run,
                          (const panel *)lasts[i] + last % in_run);
    EACH_SUM(outputs, span) EACH_VECTOR totals[row * panels + first + p].v[v] += sums[row][p].v[v];
}

INLINE void add_gradients(const float *gradients, int outputs, int64_t width, struct rows rows, int64_t count,
                          panel *totals, int64_t panels) {
    int64_t j = 0;
    for (; j + SPAN <= panels; j += SPAN)
        multiply_gradients(gradients, outputs, width, rows, count, j, SPAN, totals, panels);
    if (j < panels) multiply_gradients(gradients, outputs, width, rows, count, j, 1, totals, panels);
}

/* `partner` is the output's gradient. The taps and channels of the result are padded together to whole panels. */
EXPORT void direct_weight_gradient(int64_t begin, int64_t end, const struct convolution *shared) {
    const struct convolution job = *shared;
    const int64_t panels = divide_up(job.taps * job.channels, PANEL);
    /* The padding of copied rows is multiplied too, and some stale values would slow that down. */
    memset(get_scratch(), 0, BLOCK * (sizeof(float *) + find_row_step(job.taps * job.channels) * sizeof(float)));
    for (int64_t item = begin; item < end; item++) {
        const struct share share = find_share(&job, item, count_rows(&job));
        panel *totals = (panel *)job.weight_gradient + share.range * job.width * panels;
        memset(totals + share.first_output * panels, 0, share.outputs * panels * sizeof(panel));
        for (int64_t first = share.start; first < share.stop; first += BLOCK) {
            const int64_t count = min(BLOCK, share.stop - first);
            const float *gradients = job.partner + first * job.width;
            struct position positions[BLOCK];
            list_positions(&job, first, count, positions);
            const struct rows rows = find_rows(&job, job.phases, positions, count, 0);
            const int64_t stop = share.first_output + share.outputs;
            int64_t k = share.first_output;
            for (; k + ROWS <= stop && stop - k != 2 * PANEL_ROWS; k += ROWS) /* two equal blocks are faster */
                add_gradients(gradients + k, ROWS, job.width, rows, count, totals + k * panels, panels);
            for (; k + PANEL_ROWS <= stop; k += PANEL_ROWS)
                add_gradients(gradients + k, PANEL_ROWS, job.width, rows, count, totals + k * panels, panels);
            for (; k < stop; k++) add_gradients(gradients + k, 1, job.width, rows, count, totals + k * panels, panels);
        }
    }
}
