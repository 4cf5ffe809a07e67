/* Convolutions of any kernel, stride and channel count, also transposed, as matrix products.
 *
 * The input voxels under the kernel are copied into a row for each output voxel, a few rows at a time (im2col).
 */
#include "convolution.h"

#define BLOCK 24 /* rows at a time; `MAX_ROW_LENGTH` in convolution.py keeps them within the scratch memory */

struct position {
    int64_t sample, z, y, x;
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
            if (count == PANEL && width_step == 1)
                copy_panel((panel *)target, (const panel *)source);
            else
    UNROLL for (int k = 0; k < PANEL; k++) target[k] = k < count ? source[k * width_step] : 0;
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

/* Returns the distance between rows: whole panels, with room for an overrun, and odd to spread them over the cache. */
INLINE int64_t find_row_step(int64_t length) { return (divide_up(length + LANES, PANEL) | 1) * PANEL; }

/* Copies `count` values in whole vectors, so it reads and writes up to a vector too many. */
INLINE void copy_vectors(float *target, const float *source, int64_t count) {
    AT(target) = AT(source);
    for (int64_t i = LANES; i < count; i += LANES) {
        AT(target + i) = AT(source + i);
        __asm__(""); /* or the compiler calls memcpy, which takes longer than the copy */
    }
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

/* Copies the voxels under the kernel at each position into a row. */
static void gather_rows(const struct convolution *job, const struct phase *phase, const struct position *positions,
                        int64_t count, float *rows, int64_t row_step) {
    const struct convolution local = *job;
    const struct phase p = *phase;
    const int64_t *size = local.input_size;
    const int64_t run = p.kernel[2] * local.channels;
    const int64_t line = size[2] * local.channels;
    const int64_t reach = ((p.kernel[0] - 1) * size[1] + p.kernel[1] - 1) * line + run + LANES;
    const int64_t last_start = local.samples * size[0] * size[1] * line - reach;
    for (int64_t i = 0; run && i < count; i++) {
        const int64_t z = positions[i].z * local.input_step[0] + p.origin[0];
        const int64_t y = positions[i].y * local.input_step[1] + p.origin[1];
        const int64_t x = positions[i].x * local.input_step[2] + p.origin[2];
        const int64_t start = ((positions[i].sample * size[0] + z) * size[1] + y) * line + x * local.channels;
        float *target = rows + i * row_step;
        if ((z | y | x) < 0 || z + p.kernel[0] > size[0] || y + p.kernel[1] > size[1] || x + p.kernel[2] > size[2] ||
            start > last_start) {
            gather_at_border(job, p.kernel, (struct position){positions[i].sample, z, y, x}, target);
            continue;
        }
        for (int64_t dz = 0; dz < p.kernel[0]; dz++)
            for (int64_t dy = 0; dy < p.kernel[1]; dy++, target += run)
                copy_vectors(target, local.input + start + (dz * size[1] + dy) * line, run);
    }
}

/* Returns whether the input's voxels are the rows as they lie, so that nothing needs to be copied. */
INLINE int is_pointwise(const struct convolution *job, const struct phase *phase) {
    for (int axis = 0; axis < 3; axis++) {
        if (phase->kernel[axis] != 1 || phase->origin[axis] || job->input_step[axis] != 1) return 0;
        if (count_positions(job, axis) != job->input_size[axis]) return 0;
    }
    return 1;
}

/* Returns the index of the output voxel that a phase gives at a position, or -1 if that lies beyond the output. */
INLINE int64_t find_output(const struct convolution *job, const struct phase *phase, struct position at) {
    const int64_t *size = job->output_size;
    const int64_t z = at.z * job->output_step[0] + phase->offset[0];
    const int64_t y = at.y * job->output_step[1] + phase->offset[1];
    const int64_t x = at.x * job->output_step[2] + phase->offset[2];
    return z < size[0] && y < size[1] && x < size[2] ? ((at.sample * size[0] + z) * size[1] + y) * size[2] + x : -1;
}

/* Multiplies ROWS rows by a panel of weights. It is not inlined, so that it has all the registers. */
static __attribute__((noinline)) void multiply_rows(const float *rows, int64_t row_step, int64_t length,
                                                    const panel *weights, panel *products) {
    panel sums[ROWS] = {0};
    UNROLL_BY_4 for (int64_t j = 0; j < length; j++)
        add_outer_product(sums, ROWS, rows + j, row_step, weights + j);
    UNROLL for (int row = 0; row < ROWS; row++) copy_panel(products + row, sums + row);
}

static void convolve_block(const struct convolution *job, const struct phase *phase, struct share share,
                           const struct position *positions, int64_t first, int64_t count) {
    const int64_t length = phase->kernel[0] * phase->kernel[1] * phase->kernel[2] * job->channels;
    const int64_t width = job->width;
    const float slope = job->slope;
    const float *addend = job->addend;
    float *output = job->output;
    int64_t voxels[BLOCK];
    for (int64_t i = 0; i < count; i++) voxels[i] = find_output(job, phase, positions[i]);

    const float *rows = job->input + first * job->channels;
    int64_t row_step = job->channels;
    if (count % ROWS || !is_pointwise(job, phase)) {
        float *copies = (float *)get_scratch();
        row_step = find_row_step(length);
        gather_rows(job, phase, positions, count, copies, row_step);
        memset(copies + count * row_step, 0, (divide_up(count, ROWS) * ROWS - count) * row_step * sizeof(float));
        rows = copies;
    }

    for (int64_t out = share.first_output; out < share.first_output + share.outputs; out += PANEL) {
        const panel *weights = (panel *)job->packed + (out / PANEL * job->taps + phase->first_tap) * job->channels;
        const float *bias = job->bias ? job->bias + out : 0;
        for (int64_t top = 0; top < count; top += ROWS) {
            const int64_t bottom = min(top + ROWS, count);
            for (int64_t i = top; i < bottom; i++) {
                prefetch(output, voxels[i] * width + out);
                if (addend) prefetch(addend, voxels[i] * width + out);
            }
            panel products[ROWS];
            multiply_rows(rows + top * row_step, row_step, length, weights, products);
            for (int64_t i = top; i < bottom; i++) {
                const int64_t index = voxels[i] * width + out;
                panel *product = products + i - top;
                if (voxels[i] < 0) continue;
                if (out + PANEL <= width) {
                    store_output(output + index, product, bias, addend ? addend + index : 0, slope);
                    continue;
                }
                UNROLL for (int k = 0; k < PANEL; k++) {
                    if (out + k == width) break;
                    float value = ((float *)product)[k];
                    if (bias) value += bias[k];
                    if (addend) value += addend[index + k];
                    output[index + k] = slope == 1 || value > 0 ? value : value * slope;
                }
            }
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
                convolve_block(&job, job.phases + phase, share, positions, first, count);
        }
    }
}

/* Adds the products of `outputs` channels of the output's gradient and `count` rows to the weights' gradient. */
INLINE void multiply_gradients(const float *gradients, int outputs, int64_t width, const panel *rows, int64_t count,
                               int64_t row_step, panel *totals, int64_t panels) {
    for (int64_t j = 0; j < panels; j++) {
        panel sums[ROWS] = {0};
        UNROLL_BY_4 for (int64_t i = 0; i < count; i++)
            add_outer_product(sums, outputs, gradients + i * width, 1, rows + i * row_step + j);
        UNROLL for (int row = 0; row < outputs; row++) EACH_VECTOR totals[row * panels + j].v[v] += sums[row].v[v];
    }
}

/* `partner` is the output's gradient. The taps and channels of the result are padded together to whole panels. */
EXPORT void direct_weight_gradient(int64_t begin, int64_t end, const struct convolution *shared) {
    const struct convolution job = *shared;
    const int64_t panels = divide_up(job.taps * job.channels, PANEL);
    const int64_t step = find_row_step(job.taps * job.channels) / PANEL;
    panel *rows = memset(get_scratch(), 0, BLOCK * step * sizeof(panel));
    for (int64_t item = begin; item < end; item++) {
        const struct share share = find_share(&job, item, count_rows(&job));
        panel *totals = (panel *)job.weight_gradient + share.range * job.width * panels;
        memset(totals + share.first_output * panels, 0, share.outputs * panels * sizeof(panel));
        for (int64_t first = share.start; first < share.stop; first += BLOCK) {
            const int64_t count = min(BLOCK, share.stop - first);
            const float *gradients = job.partner + first * job.width;
            struct position positions[BLOCK];
            list_positions(&job, first, count, positions);
            gather_rows(&job, job.phases, positions, count, (float *)rows, step * PANEL);
            const int64_t stop = share.first_output + share.outputs;
            int64_t k = share.first_output;
            for (; k + ROWS <= stop && stop - k != 8; k += ROWS) /* eight are faster as two fours */
                multiply_gradients(gradients + k, ROWS, job.width, rows, count, step, totals + k * panels, panels);
            for (; k + 4 <= stop; k += 4)
                multiply_gradients(gradients + k, 4, job.width, rows, count, step, totals + k * panels, panels);
            for (; k < stop; k++)
                multiply_gradients(gradients + k, 1, job.width, rows, count, step, totals + k * panels, panels);
        }
    }
}
