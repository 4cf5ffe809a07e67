/* Batch and instance norm, fused with the activation. The channel count must be whole panels.
 *
 * Each pass is two jobs: the first sums over each range of rows, and the second uses the totals. An item is a sample
 * and a range. Batch norm's input is a single sample.
 */
#include "vectors.h"

#define RUN 64 /* Rows that are summed in single precision, before the sums are added up in double. */
#define MAX_CHANNELS 2048

/* `_NormJob` in norm.py has the same fields. */
struct norm {
    const float *input; /* (samples, rows, channels) */
    float *output;      /* It may be the input. In the backward pass, it is the input's gradient. */
    const float *weight;
    const float *bias;
    float *moments;      /* (samples, 2, channels): the mean and the variance */
    double *sums;        /* (samples, ranges, 2, channels) */
    float *running_mean; /* or NULL */
    float *running_variance;
    const float *gradient; /* of the output */
    float *weight_gradient;
    float *bias_gradient;
    int64_t samples;
    int64_t rows;
    int64_t channels;
    int64_t ranges;
    double epsilon;
    double momentum;
    double slope; /* of the activation below 0 */
};

INLINE int64_t find_first_row(const struct norm *job, int64_t item) {
    return item / job->ranges * job->rows + job->rows * (item % job->ranges) / job->ranges;
}

/* Returns the mean over a sample's rows of one of the sums, whose index is a channel of the first or the second. */
INLINE double average(const struct norm *job, int64_t sample, int64_t index) {
    double total = 0;
    for (int64_t range = 0; range < job->ranges; range++)
        total += job->sums[(sample * job->ranges + range) * 2 * job->channels + index];
    return total / job->rows;
}

INLINE float find_scale(const struct norm *job, int64_t channel, float variance) {
    return job->weight[channel] / __builtin_sqrt(variance + job->epsilon);
}

/* Sums the values and their squares. They are taken about each run's first row, so a large mean costs no digits. */
EXPORT void norm_sum(int64_t begin, int64_t end, const struct norm *shared) {
    const struct norm job = *shared;
    for (int64_t item = begin; item < end; item++) {
        const int64_t stop = find_first_row(&job, item + 1);
        double *sums = job.sums + item * 2 * job.channels;
        memset(sums, 0, 2 * job.channels * sizeof(double));
        for (int64_t first = find_first_row(&job, item); first < stop; first += RUN) {
            const int64_t count = min(RUN, stop - first);
            for (int64_t c = 0; c < job.channels; c += PANEL) {
                const panel *x = (const panel *)(job.input + first * job.channels + c);
                panel centre, total = {0}, squares = {0};
                copy_panel(&centre, x);
                for (int64_t i = 0; i < count; i++) EACH_VECTOR {
                        const vec deviation = x[i * (job.channels / PANEL)].v[v] - centre.v[v];
                        total.v[v] += deviation;
                        squares.v[v] += deviation * deviation;
                    }
                for (int k = 0; k < PANEL; k++) {
                    const double start = ((float *)&centre)[k];
                    const double rest = ((float *)&total)[k];
                    sums[c + k] += count * start + rest;
                    sums[job.channels + c + k] += start * (count * start + 2 * rest) + ((float *)&squares)[k];
                }
            }
        }
    }
}

EXPORT void norm_apply(int64_t begin, int64_t end, const struct norm *shared) {
    const struct norm job = *shared;
    float means[MAX_CHANNELS], scales[MAX_CHANNELS];
    for (int64_t item = begin; item < end; item++) {
        const int64_t sample = item / job.ranges;
        const int is_first = item % job.ranges == 0;
        for (int64_t c = 0; (item == begin || is_first) && c < job.channels; c++) {
            const double mean = average(&job, sample, c);
            const double difference = average(&job, sample, job.channels + c) - mean * mean;
            const float variance = difference < 0 ? 0 : difference;
            means[c] = mean;
            scales[c] = find_scale(&job, c, variance);
            if (!is_first) continue;
            job.moments[sample * 2 * job.channels + c] = mean;
            job.moments[(sample * 2 + 1) * job.channels + c] = variance;
            if (!job.running_mean) continue;
            job.running_mean[c] += job.momentum * (mean - job.running_mean[c]);
            job.running_variance[c] +=
                job.momentum * ((double)variance * job.rows / (job.rows - 1) - job.running_variance[c]);
        }
        const int64_t stop = find_first_row(&job, item + 1) * job.channels;
        for (int64_t row = find_first_row(&job, item) * job.channels; row < stop; row += job.channels)
            for (int64_t c = 0; c < job.channels; c += LANES) {
                const vec centred = AT(job.input + row + c) - AT(means + c);
                const vec value = centred * AT(scales + c) + AT(job.bias + c);
                AT(job.output + row + c) = leak(value, value, job.slope);
            }
    }
}

/* Sums the gradient before the activation, and its product with the centred input. */
EXPORT void norm_sum_gradients(int64_t begin, int64_t end, const struct norm *shared) {
    const struct norm job = *shared;
    float scales[MAX_CHANNELS];
    for (int64_t item = begin; item < end; item++) {
        const int64_t stop = find_first_row(&job, item + 1);
        const float *means = job.moments + item / job.ranges * 2 * job.channels;
        double *sums = job.sums + item * 2 * job.channels;
        memset(sums, 0, 2 * job.channels * sizeof(double));
        for (int64_t c = 0; c < job.channels; c++) scales[c] = find_scale(&job, c, means[job.channels + c]);
        for (int64_t first = find_first_row(&job, item); first < stop; first += RUN)
            for (int64_t c = 0; c < job.channels; c += PANEL) {
                panel total = {0}, products = {0};
                for (int64_t row = first; row < min(first + RUN, stop); row++) EACH_VECTOR {
                        const int64_t k = c + v * LANES;
                        const vec centred = AT(job.input + row * job.channels + k) - AT(means + k);
                        const vec value = centred * AT(scales + k) + AT(job.bias + k);
                        const vec gradient = leak(AT(job.gradient + row * job.channels + k), value, job.slope);
                        total.v[v] += gradient;
                        products.v[v] += gradient * centred;
                    }
                for (int k = 0; k < PANEL; k++) {
                    sums[c + k] += ((float *)&total)[k];
                    sums[job.channels + c + k] += ((float *)&products)[k];
                }
            }
    }
}

static void store_parameter_gradients(const struct norm *job) {
    for (int64_t c = 0; c < job->channels; c++) {
        double for_weight = 0, for_bias = 0;
        for (int64_t sample = 0; sample < job->samples; sample++) {
            const float variance = job->moments[(sample * 2 + 1) * job->channels + c];
            for_weight += average(job, sample, job->channels + c) / __builtin_sqrt(variance + job->epsilon);
            for_bias += average(job, sample, c);
        }
        job->weight_gradient[c] = for_weight * job->rows;
        job->bias_gradient[c] = for_bias * job->rows;
    }
}

/* The first item also gives the gradients of the weight and the bias. */
EXPORT void norm_input_gradient(int64_t begin, int64_t end, const struct norm *shared) {
    const struct norm job = *shared;
    if (begin == 0) store_parameter_gradients(shared);
    float scales[MAX_CHANNELS], mean_gradients[MAX_CHANNELS], regressions[MAX_CHANNELS];
    for (int64_t item = begin; item < end; item++) {
        const int64_t sample = item / job.ranges;
        const float *means = job.moments + sample * 2 * job.channels;
        for (int64_t c = 0; (item == begin || item % job.ranges == 0) && c < job.channels; c++) {
            const float variance = means[job.channels + c];
            scales[c] = find_scale(&job, c, variance);
            mean_gradients[c] = average(&job, sample, c);
            regressions[c] = average(&job, sample, job.channels + c) / (variance + job.epsilon);
        }
        const int64_t stop = find_first_row(&job, item + 1) * job.channels;
        for (int64_t row = find_first_row(&job, item) * job.channels; row < stop; row += job.channels)
            for (int64_t c = 0; c < job.channels; c += LANES) {
                const vec centred = AT(job.input + row + c) - AT(means + c);
                const vec value = centred * AT(scales + c) + AT(job.bias + c);
                const vec gradient = leak(AT(job.gradient + row + c), value, job.slope);
                AT(job.output + row + c) =
                    AT(scales + c) * (gradient - AT(mean_gradients + c) - centred * AT(regressions + c));
            }
    }
}
