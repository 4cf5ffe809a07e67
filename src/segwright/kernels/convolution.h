/* The job of a convolution. `_ConvolutionJob` in convolution.py has the same fields. A 2D image is a volume of one
 * slice. */
#pragma once
#include "vectors.h"

/* A dense convolution that gives every `output_step`-th output voxel. Only a transposed convolution has several. */
struct phase {
    int64_t kernel[3];
    int64_t origin[3]; /* the first input voxel of the first output voxel */
    int64_t offset[3]; /* the first output voxel */
    int64_t first_tap;
};

struct convolution {
    const float *input;     /* (samples, *input_size, channels) */
    float *output;          /* (samples, *output_size, width) */
    const float *second;    /* or NULL: the input's channels from `split` on, which `input` then lacks */
    const float *weights;   /* (width, channels, taps), with `weight_steps` */
    float *packed;          /* (panels of width, taps, channels, PANEL) */
    const float *bias;      /* or NULL */
    const float *addend;    /* shaped like the output, or NULL */
    const float *partner;   /* shaped like the output: its correlation with the input is the weights' gradient */
    float *weight_gradient; /* a part for each range, each laid out like PyTorch's channels-last weights */
    const struct phase *phases;
    const int64_t *tap_order; /* the phases' taps, one phase after another */
    int64_t samples;
    int64_t channels;
    int64_t split;
    int64_t width;
    int64_t taps;
    int64_t phase_count;
    int64_t input_size[3];
    int64_t output_size[3];
    int64_t input_step[3];
    int64_t output_step[3];
    int64_t weight_steps[3];
    int64_t ranges; /* The voxels are divided into this many ranges, which are worked on apart. */
    int64_t group;  /* So are groups of this many output channels. */
    double slope;   /* of the activation below 0 */
};

/* One item of a job: the rows or tiles from `start` up to `stop`, for a group of output channels. */
struct share {
    int64_t range;
    int64_t start;
    int64_t stop;
    int64_t first_output;
    int64_t outputs;
};

INLINE struct share find_share(const struct convolution *job, int64_t item, int64_t total) {
    const int64_t range = item % job->ranges;
    const int64_t first_output = item / job->ranges * job->group;
    const int64_t outputs = min(job->group, job->width - first_output);
    return (struct share){range, total * range / job->ranges, total * (range + 1) / job->ranges, first_output, outputs};
}

/* Stores a panel of the output, after adding the bias and the addend, if any, and applying the activation. */
INLINE void store_output(float *output, const panel *sums, const float *bias, const float *addend, float slope) {
    EACH_VECTOR {
        vec value = sums->v[v];
        if (bias) value += ((const vec *)bias)[v];
        if (addend) value += ((const vec *)addend)[v];
        ((vec *)output)[v] = slope == 1 ? value : leak(value, value, slope);
    }
}
