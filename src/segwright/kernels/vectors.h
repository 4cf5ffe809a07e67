/* The vector type and the register-blocked matrix product that all kernels are made of.
 *
 * The same source is compiled once for each instruction set. Every exported function has the signature of a callback
 * of PyTorch's `torch_parallel_for`: it does the items from `begin` up to `end` of a job. It allocates nothing and
 * starts no thread. Tensors are single precision and channels-last.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define PANEL 16                /* Channels are handled in panels of one cache line. */
#define VECTORS (PANEL / LANES) /* in a panel */
#if LANES == 16
#define ROWS 12      /* Rows whose sums fit in the registers. */
#define PANEL_ROWS 8 /* The same, where it must divide a panel. */
#define SPAN 2       /* Panels in each of those rows. Two halve the loads. */
#else
#define ROWS 6
#define PANEL_ROWS 4
#define SPAN 1
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#define HIDDEN
#else
#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define EACH_SUM(count, span) UNROLL for (int row = 0; row < count; row++) UNROLL for (int p = 0; p < span; p++)
#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++)

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef struct {
    vec v[VECTORS];
} panel;

#define SCRATCH_PANELS 72000

/* Returns this thread's working memory, of SCRATCH_PANELS panels. */
HIDDEN panel *get_scratch(void);

#define AT(pointer) (*(vec *)(pointer))

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Asks for the cache line of `values[index]`, which may lie outside the array. */
INLINE void prefetch(const float *values, int64_t index) {
    __builtin_prefetch((const void *)((uintptr_t)values + index * sizeof(float)), 0, 2);
}

/* Returns `value` where `sign` is positive, and `slope * value` elsewhere. NaN stays NaN. */
INLINE vec leak(vec value, vec sign, float slope) {
    const mask is_positive = sign > 0;
    return (vec)((is_positive & (mask)value) | (~is_positive & (mask)(value * slope)));
}

/* Adds the outer product of `count` numbers, `step` apart, and `span` panels to `count` rows of sums. */
INLINE void add_outer_product(panel (*sums)[SPAN], int count, const float *numbers, int64_t step, int span,
                              const panel *first, const panel *second) {
    EACH_SUM(count, span)
        EACH_VECTOR {
            const vec sum = sums[row][p].v[v] + numbers[row * step] * (p ? second : first)->v[v];
            sums[row][p].v[v] = sum;
        }
}

/* Copies a panel vector by vector, which lets the compiler keep either side in registers. */
INLINE void copy_panel(panel *target, const panel *source) {
    EACH_VECTOR target->v[v] = source->v[v];
}
