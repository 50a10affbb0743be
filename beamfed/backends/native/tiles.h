/* The inner loops of a matrix product. products.c includes this file once for AVX2 and once for
 * AVX-512, and defines the terms panel, tile and block.
 *
 * Each element is computed by the same chain of fused multiply-adds at either vector width, so both
 * widths give the same bits.
 */
#define COLUMNS (VECTORS * LANES)
typedef float NAMED(Vector) __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define Vector NAMED(Vector)
#define INLINE TARGET static inline __attribute__((always_inline))

/* Multiplies some rows of `a` by a panel. The sizes are constants once this is inlined, so the sums
 * stay in registers. */
INLINE void NAMED(tile)(int rows, int vectors, Matrix a, Size depth, const Vector *panel,
                        bool is_first, bool is_large, Vector *sums) {
    Vector sum[ROWS][VECTORS] = {0};
    const float *start[ROWS];
    UNROLLED EACH(i, rows) start[i] = a.data + a.rows[i];
    Size step = rows > 1 ? a.rows[1] - a.rows[0] : 0;
    const float *later = start[0] + 24 * step; /* the rows of a later tile, to prefetch */
    EACH(k, depth) {
        Size column = a.columns[k];
        if (is_large) __builtin_prefetch(later + (k & 7) * step + column, 0, 2);
        UNROLLED EACH(i, rows) {
            Vector x = SPREAD(start[i][column]);
            UNROLLED EACH(j, vectors) sum[i][j] = FMA(x, panel[k * vectors + j], sum[i][j]);
        }
    }
    UNROLLED EACH(i, rows) UNROLLED EACH(j, vectors) {
        if (!is_first) sum[i][j] += sums[i * vectors + j];
        sums[i * vectors + j] = sum[i][j];
    }
}

/* Copies a part of `b` into a contiguous panel, and pads each row to whole vectors. */
INLINE void NAMED(pack)(int vectors, Matrix b, Size depth, Size width, bool is_run, Vector *panel) {
    if (is_run) {
        EACH(k, depth) {
            const float *row = b.data + b.rows[k] + b.columns[0];
            UNROLLED EACH(j, vectors - 1) panel[k * vectors + j] = ((Vector *)row)[j];
            Size last = (vectors - 1) * LANES;
            panel[(k + 1) * vectors - 1] = LOAD_SOME(row + last, width - last);
        }
        return;
    }
    if (width < vectors * LANES) EACH(k, depth) panel[(k + 1) * vectors - 1] = (Vector){0};
    for (Size j = 0; j < width; j += 8)
        copy_columns((Matrix){b.data, b.rows, b.columns + j}, depth, LESSER(8, width - j),
                     (float *)panel + j, vectors * LANES);
}

/* Writes finished rows to `c`. */
INLINE void NAMED(finish)(int vectors, const Product *p, Matrix c, Size rows, Size width,
                          bool is_run, const Vector *sums) {
    EACH(i, rows) {
        float *row = c.data + c.rows[i];
        const Vector *sum = sums + i * vectors;
        if (!is_run) {
            EACH(j, width) {
                float x = ((float *)sum)[j], *target = row + c.columns[j];
                *target = p->adds ? __builtin_fmaf(p->scale, x, *target) : x;
            }
            continue;
        }
        UNROLLED EACH(j, vectors) {
            float *target = row + c.columns[0] + j * LANES;
            Size count = j < vectors - 1 ? LANES : width - j * LANES;
            Vector x = sum[j];
            if (p->adds) x = FMA(SPREAD(p->scale), x, LOAD_SOME(target, count));
            STORE_SOME(target, count, x);
        }
    }
}

/* Runs a statement with `vectors` as a constant: the number of vectors in `width` columns. */
#define WITH_VECTORS(width, statement) \
    UNROLLED for (int vectors = 1; vectors <= VECTORS; vectors++) \
        if (vectors == ((width) + LANES - 1) / LANES) statement

/* Picks the tile of these sizes. In a function of its own, a tile has enough registers for the
 * addresses of its rows. */
TARGET static __attribute__((noinline)) void NAMED(any_tile)(
    int rows, Size width, const Matrix *a, Size depth, const Vector *panel, bool is_first,
    bool is_large, Vector *sums) {
    WITH_VECTORS(width, {
        if (rows == ROWS && is_large)
            NAMED(tile)(ROWS, vectors, *a, depth, panel, is_first, true, sums);
        else if (rows == ROWS) NAMED(tile)(ROWS, vectors, *a, depth, panel, is_first, false, sums);
        else if (rows == 4) NAMED(tile)(4, vectors, *a, depth, panel, is_first, false, sums);
        else NAMED(tile)(1, vectors, *a, depth, panel, is_first, false, sums);
    })
}

/* Computes the block of `c` with `height` rows from `top`, and `width` columns from `left`. The
 * block's panels take turns with each few rows of `a`, which are then read from the L1 cache. */
INLINE void NAMED(block)(const Product *p, Size top, Size height, Size left, Size width,
                         Vector *panels, Vector *sums) {
    bool reads_run = is_run(p->b.columns + left, width);
    bool writes_run = is_run(p->c.columns + left, width);
    bool is_large = p->a.rows[p->height - 1] + p->a.columns[p->depth - 1] > CACHED;
    for (Size k = 0; k < p->depth; k += DEPTH) {
        Size depth = LESSER(DEPTH, p->depth - k);
        for (Size j = 0; j < width; j += COLUMNS) {
            Matrix b = {p->b.data, p->b.rows + k, p->b.columns + left + j};
            Size own = LESSER(COLUMNS, width - j);
            Vector *panel = panels + j / LANES * depth;
            WITH_VECTORS(own, NAMED(pack)(vectors, b, depth, own, reads_run, panel));
        }
        for (Size i = 0, rows; i < height; i += rows) {
            Size rest = height - i;
            rows = rest >= 4 + ROWS || rest == ROWS ? ROWS : rest >= 4 ? 4 : 1;
            Matrix a = {p->a.data, p->a.rows + top + i, p->a.columns + k};
            for (Size j = 0; j < width; j += COLUMNS) {
                Matrix c = {p->c.data, p->c.rows + top + i, p->c.columns + left + j};
                Size own = LESSER(COLUMNS, width - j);
                Vector *panel = panels + j / LANES * depth;
                Vector *sum = p->depth > DEPTH ? sums + (i * WIDEST + j * rows) / LANES : sums;
                NAMED(any_tile)(rows, own, &a, depth, panel, !k, is_large && !j, sum);
                if (k + depth == p->depth)
                    WITH_VECTORS(own, NAMED(finish)(vectors, p, c, rows, own, writes_run, sum));
            }
        }
    }
}

TARGET static void NAMED(multiply)(const Product *p, float *scratch) {
    Vector *panels = (Vector *)scratch, *sums = panels + DEPTH * WIDEST / LANES;
    /* A short `a` stays in the L1 cache anyway, if there is only one panel beside it. */
    Size step = p->height <= SHORT ? COLUMNS : WIDEST;
    for (Size top = 0; top < p->height; top += HEIGHT)
        for (Size left = 0; left < p->width; left += step)
            NAMED(block)(p, top, LESSER(HEIGHT, p->height - top), left,
                         LESSER(step, p->width - left), panels, sums);
}

INLINE void NAMED(add_some)(int vectors, float *target, Size length, const float *source,
                            const Term *terms, Size count) {
    Vector sum[SPAN];
    UNROLLED EACH(j, vectors) sum[j] = LOAD_SOME(target + j * LANES, length);
    EACH(n, count) {
        const float *row = source + terms[n].offset;
        Vector weight = SPREAD(terms[n].weight);
        UNROLLED EACH(j, vectors) sum[j] = FMA(weight, LOAD_SOME(row + j * LANES, length), sum[j]);
    }
    UNROLLED EACH(j, vectors) STORE_SOME(target + j * LANES, length, sum[j]);
}

TARGET static void NAMED(add_terms)(float *target, Size length, const float *source,
                                    const Term *terms, Size count) {
    Size at = 0;
    for (; at + SPAN * LANES <= length; at += SPAN * LANES)
        NAMED(add_some)(SPAN, target + at, LANES, source + at, terms, count);
    for (; at + 3 * LANES <= length; at += 3 * LANES)
        NAMED(add_some)(3, target + at, LANES, source + at, terms, count);
    for (; at < length; at += LANES)
        NAMED(add_some)(1, target + at, LESSER(LANES, length - at), source + at, terms, count);
}

#undef COLUMNS
#undef FMA
#undef INLINE
#undef LANES
#undef LOAD_SOME
#undef NAMED
#undef SPREAD
#undef STORE_SOME
#undef TARGET
#undef Vector
#undef VECTORS
#undef WITH_VECTORS
