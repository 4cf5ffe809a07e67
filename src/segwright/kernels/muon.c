/* Muon's Newton-Schulz steps on a batch of Gram matrices, as `newton_schulz` in engine/optimizers.py takes them.
 *
 * Every matrix in them is a polynomial in the Gram matrix, and so every product is symmetric: only half is computed.
 */
#include "vectors.h"

#define MAX_SIZE 128             /* as in muon.py */
#define PITCH (MAX_SIZE + PANEL) /* not a power of two, so that a column is spread over the cache */

/* `_NewtonSchulzJob` in muon.py has the same fields. */
struct newton_schulz {
    const float *grams; /* (batch, size, size) */
    float *results;
    int64_t size; /* whole panels */
    int64_t steps;
    double coefficients[3];
};

typedef float matrix[MAX_SIZE][PITCH];

/* Sets `product`, which must turn out symmetric, to `left` times `right`. */
static void multiply_symmetric(matrix left, matrix right, matrix product, int64_t size) {
    for (int64_t column = 0; column < size; column += PANEL)
        for (int64_t top = column; top < size; top += PANEL_ROWS) {
            panel sums[PANEL_ROWS] = {0};
    UNROLL_BY_4 for (int64_t i = 0; i < size; i++)
                add_outer_product(sums, PANEL_ROWS, (float *)left + top * PITCH + i, PITCH, (panel *)&right[i][column]);
            UNROLL for (int row = 0; row < PANEL_ROWS; row++) copy_panel((panel *)&product[top + row][column], sums + row);
        }
    for (int64_t row = 0; row < size; row++)
        for (int64_t column = row + 1; column < size; column++) product[row][column] = product[column][row];
}

/* An item is a matrix. */
EXPORT void newton_schulz(int64_t begin, int64_t end, const struct newton_schulz *job) {
    const int64_t size = job->size;
    const float a = job->coefficients[0];
    const float b = job->coefficients[1];
    const float c = job->coefficients[2];
    matrix *work = (matrix *)get_scratch();
    float(*gram)[PITCH] = work[0];
    float(*factor)[PITCH] = work[1];
    for (int64_t item = begin; item < end; item++) {
        float(*result)[PITCH] = work[2];
        float(*spare)[PITCH] = work[3];
        for (int64_t row = 0; row < size; row++)
            memcpy(gram[row], job->grams + (item * size + row) * size, size * sizeof(float));
        for (int64_t step = 0; step < job->steps; step++) {
            multiply_symmetric(gram, gram, factor, size);
            for (int64_t row = 0; row < size; row++) {
                for (int64_t i = 0; i < size; i++) factor[row][i] = b * gram[row][i] + c * factor[row][i];
                factor[row][row] += a;
            }
            if (step) multiply_symmetric(factor, result, spare, size);
            else memcpy(spare, factor, size * sizeof *factor);
            float(*previous)[PITCH] = result;
            result = spare;
            spare = previous;
            if (step + 1 == job->steps) break;
            multiply_symmetric(factor, gram, spare, size);
            multiply_symmetric(spare, factor, gram, size);
        }
        for (int64_t row = 0; row < size; row++)
            memcpy(job->results + (item * size + row) * size, result[row], size * sizeof(float));
    }
}
