/* Muon's Newton-Schulz steps on a batch of Gram matrices, as `newton_schulz` in engine/optimizers.py takes them.
 *
 * Every matrix in them is a polynomial in the Gram matrix, and so every product is symmetric: only half is computed.
 */
#include "vectors.h"

/* `_NewtonSchulzJob` in muon.py has the same fields. */
struct newton_schulz {
    float *matrices; /* (batch, 4, size, size): the Gram matrix, which is overwritten by the result, and three spares */
    int64_t size;    /* whole panels */
    int64_t steps;
    double coefficients[3];
};

/* Sets `product` to `left` times `right`, which must be symmetric. */
static void multiply_symmetric(const float *left, const float *right, float *product, int64_t size) {
    for (int64_t column = 0; column < size; column += PANEL)
        for (int64_t top = column; top < size; top += PANEL_ROWS) {
            panel sums[PANEL_ROWS] = {0};
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < size; i++)
                add_outer_product(sums, PANEL_ROWS, left + top * size + i, size, (const panel *)(right + i * size + column));
            UNROLL for (int row = 0; row < PANEL_ROWS; row++)
                copy_panel((panel *)(product + (top + row) * size + column), sums + row);
        }
    for (int64_t row = 0; row < size; row++)
        for (int64_t column = row + 1; column < size; column++) product[row * size + column] = product[column * size + row];
}

/* An item is a matrix. */
EXPORT void newton_schulz(int64_t begin, int64_t end, const struct newton_schulz *job) {
    const int64_t size = job->size;
    const int64_t area = size * size;
    const float a = job->coefficients[0], b = job->coefficients[1], c = job->coefficients[2];
    for (int64_t item = begin; item < end; item++) {
        float *gram = job->matrices + item * 4 * area;
        float *factor = gram + area;
        float *result = gram + 2 * area;
        float *spare = gram + 3 * area;
        for (int64_t step = 0; step < job->steps; step++) {
            multiply_symmetric(gram, gram, factor, size);
            for (int64_t i = 0; i < area; i++) factor[i] = b * gram[i] + c * factor[i];
            for (int64_t i = 0; i < size; i++) factor[i * size + i] += a;
            if (step) multiply_symmetric(factor, result, spare, size);
            const int is_last = step + 1 == job->steps;
            memcpy(is_last ? gram : result, step ? spare : factor, area * sizeof(float));
            if (is_last) break;
            multiply_symmetric(factor, gram, spare, size);
            multiply_symmetric(spare, factor, gram, size);
        }
    }
}
