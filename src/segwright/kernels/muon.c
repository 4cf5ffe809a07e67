/* Muon's update of whole matrices, as `Optimizer._muon` in engine/optimizers.py makes it with PyTorch's operators.
 *
 * Every matrix in the Newton-Schulz steps is a polynomial in the Gram matrix, and so every product is symmetric: only
 * half is computed.
 */
#include "vectors.h"

#define MAX_SIZE 320             /* as in muon.py */
#define PITCH (MAX_SIZE + PANEL) /* not a power of two, so that a column is spread over the cache */
#define CHUNK 64                 /* columns of an update at a time */

struct layer {
    float *weights;      /* (size, columns), each whole panels */
    const float *update; /* the same */
    int64_t size;
    int64_t columns;
};

/* `_MuonJob` in muon.py has the same fields. */
struct muon {
    const struct layer *layers;
    int64_t count;
    int64_t taken; /* the number of layers that some thread has begun */
    int64_t steps;
    double coefficients[3];
    double epsilon;
    double kept; /* the fraction of the weights that their decay leaves */
    double rate;
};

typedef float (*matrix)[PITCH];

/* Adds a block of `left` transposed times `right`, which have `count` rows, to `product`. */
INLINE void add_block(matrix left, matrix right, int64_t count, matrix product, int64_t top, int64_t column, int span) {
    panel sums[PANEL_ROWS][SPAN];
    EACH_SUM(PANEL_ROWS, span) copy_panel(&sums[row][p], (panel *)&product[top + row][column] + p);
    UNROLL_BY_4
    for (int64_t i = 0; i < count; i++) {
        const panel *factors = (panel *)&right[i][column];
        add_outer_product(sums, PANEL_ROWS, &left[i][top], 1, span, factors, factors + 1);
    }
    EACH_SUM(PANEL_ROWS, span) copy_panel((panel *)&product[top + row][column] + p, &sums[row][p]);
}

/* Adds the blocks of a product from the diagonal down, or with `is_whole` all of them. */
static void add_product(matrix left, matrix right, int64_t count, matrix product, int64_t rows, int64_t columns,
                        int is_whole) {
    for (int64_t column = 0; column < columns; column += SPAN * PANEL)
        for (int64_t top = is_whole ? 0 : column; top < rows; top += PANEL_ROWS) {
            if (column + SPAN * PANEL <= columns) add_block(left, right, count, product, top, column, SPAN);
            else add_block(left, right, count, product, top, column, 1);
        }
}

static void clear(matrix values, int64_t size) {
    for (int64_t row = 0; row < size; row++) memset(values[row], 0, size * sizeof(float));
}

static void fill_upper_half(matrix values, int64_t size) {
    for (int64_t row = 0; row < size; row++)
        for (int64_t column = row + 1; column < size; column++) values[row][column] = values[column][row];
}

static void multiply_symmetric(matrix left, matrix right, matrix product, int64_t size) {
    clear(product, size);
    add_product(left, right, size, product, size, size, 0);
    fill_upper_half(product, size);
}

/* Sets `gram` to the Gram matrix of the update over its norm, and returns that norm. */
static float compute_gram(struct layer layer, matrix gram, matrix spare, float epsilon) {
    clear(gram, layer.size);
    for (int64_t first = 0; first < layer.columns; first += CHUNK) {
        const int64_t count = min(CHUNK, layer.columns - first);
        for (int64_t row = 0; row < layer.size; row++)
            for (int64_t i = 0; i < count; i++) spare[i][row] = layer.update[row * layer.columns + first + i];
        add_product(spare, spare, count, gram, layer.size, layer.size, 0);
    }
    fill_upper_half(gram, layer.size);
    float trace = 0;
    for (int64_t row = 0; row < layer.size; row++) trace += gram[row][row];
    const float norm = __builtin_sqrtf(trace) + epsilon;
    for (int64_t row = 0; row < layer.size; row++)
        for (int64_t i = 0; i < layer.size; i++) gram[row][i] /= norm * norm;
    return norm;
}

/* Returns the product of the steps' factors, in one of the three matrices after `gram`, which is overwritten. */
static matrix take_steps(const struct muon *job, matrix gram, int64_t size) {
    const float a = job->coefficients[0];
    const float b = job->coefficients[1];
    const float c = job->coefficients[2];
    matrix factor = gram + MAX_SIZE;
    matrix result = factor + MAX_SIZE;
    matrix spare = result + MAX_SIZE;
    for (int64_t step = 0; step < job->steps; step++) {
        multiply_symmetric(gram, gram, factor, size);
        for (int64_t row = 0; row < size; row++) {
            for (int64_t i = 0; i < size; i++) factor[row][i] = b * gram[row][i] + c * factor[row][i];
            factor[row][row] += a;
        }
        if (step) multiply_symmetric(factor, result, spare, size);
        else memcpy(spare, factor, size * sizeof *factor);
        matrix previous = result;
        result = spare;
        spare = previous;
        if (step + 1 == job->steps) break;
        multiply_symmetric(factor, gram, spare, size);
        multiply_symmetric(spare, factor, gram, size);
    }
    return result;
}

/* Sets the weights to `kept` times themselves, plus `scale` times the symmetric `factor` times the update. */
static void apply_update(struct layer layer, matrix factor, matrix spare, float kept, float scale) {
    matrix sums = (matrix)&spare[0][CHUNK];
    for (int64_t first = 0; first < layer.columns; first += CHUNK) {
        const int64_t count = min(CHUNK, layer.columns - first);
        for (int64_t row = 0; row < layer.size; row++)
            for (int64_t i = 0; i < count; i += LANES) {
                AT(&spare[row][i]) = scale * AT(layer.update + row * layer.columns + first + i);
                AT(&sums[row][i]) = kept * AT(layer.weights + row * layer.columns + first + i);
            }
        add_product(factor, spare, layer.size, sums, layer.size, count, 1);
        for (int64_t row = 0; row < layer.size; row++)
            memcpy(layer.weights + row * layer.columns + first, sums[row], count * sizeof(float));
    }
}

/* An item is a thread, which takes one layer after another. Which thread takes a layer changes no bit of it. */
EXPORT void muon(int64_t begin, int64_t end, struct muon *job) {
    matrix work = (matrix)get_scratch();
    for (int64_t index; (index = __atomic_fetch_add(&job->taken, 1, __ATOMIC_RELAXED)) < job->count;) {
        const struct layer layer = job->layers[index];
        const float norm = compute_gram(layer, work, work + MAX_SIZE, job->epsilon);
        matrix factor = take_steps(job, work, layer.size);
        apply_update(layer, factor, work, job->kept, -job->rate / norm);
    }
}
