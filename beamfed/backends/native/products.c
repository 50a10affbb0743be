/* Matrix products of the small sizes that occur in one client's training step.
 *
 * BLAS spends most of such a product on repacking both operands. Here the left operand is read in
 * place, through lists of offsets. So a convolution is a product too, and needs no copy of its
 * patches.
 *
 * In `c = a b`, `c` is height by width, and the inner dimension is the depth. A panel is a part of
 * `b` that is copied into contiguous memory. A tile is a few rows of `a` times a panel, summed in
 * registers. A block is the part of `c` that is finished before the next part is begun.
 */
#include "machine.h"

#define ROWS 6      /* the rows in a tile */
#define DEPTH 128   /* the rows in a panel, so that a block's panels fit the L1 cache */
#define HEIGHT 1020 /* the rows in a block, so that its partial sums fit the L2 cache */
#define CACHED (1 << 18) /* a left operand with more elements than this is prefetched */
#define SPAN 10     /* the vectors that `add_terms` sums at a time */
#define WIDEST 64   /* the columns in a block, which has one or more panels */
#define SHORT 32    /* with no more rows than this, a block has one panel */
#define LARGE 256   /* BLAS is as quick once all three sides are this long */
#define UNROLLED _Pragma("GCC unroll 16")

bool uses_avx512;

/* Returns whether the offsets are consecutive, so that their elements are contiguous. */
static inline bool is_run(const Size *offsets, Size count) {
    Size differences = 0;
    EACH(i, count) differences |= offsets[i] - offsets[0] - i;
    return !differences;
}

/* Copies up to 8 columns of a matrix, usually a transposed one, into rows `step` apart. */
AVX2 static void copy_columns(Matrix x, Size height, Size width, float *out, Size step) {
    const float *column[8]; /* a missing column repeats the last, and lands in the padding */
    UNROLLED EACH(j, 8) column[j] = x.data + x.columns[LESSER(j, width - 1)];
    bool is_all_run = is_run(x.rows, height);
    for (Size top = 0; top < height; top += 4, out += 4 * step) {
        Size rows = LESSER(4, height - top), first = x.rows[top];
        if (rows < 4 || !(is_all_run || is_run(x.rows + top, 4))) {
            EACH(i, rows) EACH(j, width) out[i * step + j] = column[j][x.rows[top + i]];
            continue;
        }
        __m256 lines[4], mixed[4];
        UNROLLED EACH(j, 4) lines[j] = _mm256_loadu2_m128(column[j + 4] + first, column[j] + first);
        UNROLLED EACH(pass, 2) { /* transposes the 4 by 4 elements in each half of the lines */
            UNROLLED EACH(j, 2) {
                mixed[2 * j] = _mm256_unpacklo_ps(lines[j], lines[j + 2]);
                mixed[2 * j + 1] = _mm256_unpackhi_ps(lines[j], lines[j + 2]);
            }
            UNROLLED EACH(j, 4) lines[j] = mixed[j];
        }
        UNROLLED EACH(i, 4) _mm256_storeu_ps(out + i * step, lines[i]);
    }
}

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#define LANES 16
#define VECTORS 4
#define SPREAD _mm512_set1_ps
#define FMA _mm512_fmadd_ps
#define LOAD_SOME(at, count) \
    ((count) == 16 ? _mm512_loadu_ps(at) : _mm512_maskz_loadu_ps((1u << (count)) - 1, at))
#define STORE_SOME(at, count, x) \
    ((count) == 16 ? _mm512_storeu_ps(at, x) : _mm512_mask_storeu_ps(at, (1u << (count)) - 1, x))
#include "tiles.h"

#define NAMED(name) name##_avx2
#define TARGET AVX2
#define LANES 8
#define VECTORS 2
#define SPREAD _mm256_set1_ps
#define FMA _mm256_fmadd_ps
#define LOAD_SOME LOAD_FEW
#define STORE_SOME STORE_FEW
#include "tiles.h"

/* Allocates the scratch memory and the lists of offsets. The caller fills the lists, and later
 * releases `memory`. Returns false if the product is empty, is large enough for BLAS, or gets no
 * memory. */
bool begin_product(Product *p, Size height, Size depth, Size width) {
    Size shortest = LESSER(height, LESSER(depth, width)), longer = height > width ? height : width;
    Size scratch = (DEPTH + LESSER(HEIGHT, longer)) * WIDEST * sizeof(float);
    Size bytes = scratch + 2 * (height + depth + width) * sizeof(Size);
    *p = (Product){.height = height, .depth = depth, .width = width};
    if (!shortest || shortest >= LARGE || !allocate(&p->memory, NPY_UINT8, 1, 1, &bytes))
        return false;
    p->a.rows = (Size *)(p->memory.data + scratch), p->a.columns = p->a.rows + height;
    p->b.rows = p->a.columns + depth, p->b.columns = p->b.rows + depth;
    p->c.rows = p->b.columns + width, p->c.columns = p->c.rows + height;
    return true;
}

/* Lists the offset of each element of a float array with this shape and strides, in C order. */
AVX2 void list_offsets(Size *offsets, int rank, const Size *shape, const Size *strides) {
    Size count = 1;
    offsets[0] = 0;
    for (int axis = rank; axis--; count *= shape[axis]) {
        Size stride = strides[axis] / 4, length = shape[axis];
        if (count == 1) EACH(i, length) offsets[i] = i * stride;
        else for (Size i = 1; i < length; i++)
            EACH(j, count) offsets[i * count + j] = offsets[j] + i * stride;
    }
}

static Matrix transposed(Matrix x) { return (Matrix){x.data, x.columns, x.rows}; }

static bool starts_with_run(const Size *offsets, Size count) {
    return is_run(offsets, LESSER(count, 8));
}

/* Estimates a product's cycles: the arithmetic on whole vectors, packing `b`, and writing `c`. */
static double cost_of(const Product *p) {
    double vectors = (p->width + 15) / 16;
    return vectors * p->depth * (p->height * (vectors < 2 ? 0.7 : 0.5)) +
           vectors * p->depth * (starts_with_run(p->b.columns, p->width) ? 1 : 8) +
           vectors * p->height * (starts_with_run(p->c.columns, p->width) ? 1 : 24);
}

/* Computes the product or its transpose, whichever is quicker. Both give the same bits. */
void multiply(const Product *p) {
    Product other = *p;
    other.a = transposed(p->b), other.b = transposed(p->a), other.c = transposed(p->c);
    other.height = p->width, other.width = p->height;
    p = cost_of(&other) < cost_of(p) ? &other : p;
    (uses_avx512 ? multiply_avx512 : multiply_avx2)(p, (float *)p->memory.data);
}

/* For each term, adds to the target its weight times the row at its offset in the source. */
void add_terms(float *target, Size length, const float *source, const Term *terms, Size count) {
    (uses_avx512 ? add_terms_avx512 : add_terms_avx2)(target, length, source, terms, count);
}

AVX2 static float dot(const float *a, const float *b, Size count) {
    __m256 sums[4] = {0};
    Size whole = count - count % 32;
    float total = 0;
    for (Size i = 0; i < whole; i += 32)
        UNROLLED EACH(j, 4) sums[j] = _mm256_fmadd_ps(_mm256_loadu_ps(a + i + 8 * j),
                                                      _mm256_loadu_ps(b + i + 8 * j), sums[j]);
    EACH(j, 4) EACH(lane, 8) total += sums[j][lane];
    for (Size i = whole; i < count; i++) total += a[i] * b[i];
    return total;
}

/* Returns the start of the matrix at position `index` in a stack. */
static float *matrix_at(const Value *x, Size index) {
    char *data = x->data;
    for (int axis = x->rank - 2; axis--; index /= x->shape[axis])
        data += index % x->shape[axis] * x->strides[axis];
    return (float *)data;
}

/* Transposes the operands as the attributes ask, and broadcasts their stacks to the same shape. */
static bool align(const Node *node, Value **in, Value *a, Value *b, Size *result_shape) {
    int rank = in[0]->rank > in[1]->rank ? in[0]->rank : in[1]->rank, last = rank - 1;
    Value *views[] = {a, b};
    EACH(axis, rank) result_shape[axis] = 1;
    EACH(k, 2) EACH(axis, in[k]->rank - 2) if (in[k]->shape[axis] != 1)
        result_shape[rank - in[k]->rank + axis] = in[k]->shape[axis];
    EACH(k, 2) {
        memcpy(result_shape + rank - 2, in[k]->shape + in[k]->rank - 2, 2 * sizeof(Size));
        if (!broadcast(in[k], rank, result_shape, views[k])) return false;
        Value given = *views[k];
        if (node->attrs.at[k]) EACH(i, 2) {
            views[k]->shape[last - i] = given.shape[last - 1 + i];
            views[k]->strides[last - i] = given.strides[last - 1 + i];
        }
    }
    result_shape[last - 1] = a->shape[last - 1], result_shape[last] = b->shape[last];
    return a->shape[last] == b->shape[last - 1];
}

static void list_matrix(Matrix matrix, const Value *x, int row_axes) {
    int first = x->rank - 1 - row_axes, last = x->rank - 1;
    list_offsets(matrix.rows, row_axes, x->shape + first, x->strides + first);
    list_offsets(matrix.columns, 1, x->shape + last, x->strides + last);
}

static Outcome multiply_stacks(const Value *a, const Value *b, const Value *c, const float *scale) {
    int last = c->rank - 1;
    Size count = 1, height = c->shape[last - 1], depth = a->shape[last], width = c->shape[last];
    bool shares_b = true; /* if the stack shares one `b`, it is one tall product */
    EACH(axis, last - 1) count *= c->shape[axis], shares_b &= !b->strides[axis];
    if (!size_of(c) || !depth) {
        if (!scale) fill_zeros(c);
        return DONE;
    }
    if (!scale && height == 1 && width == 1 && a->strides[last] == 4 && b->strides[last - 1] == 4) {
        EACH(i, count) *matrix_at(c, i) = dot(matrix_at(a, i), matrix_at(b, i), depth);
        return DONE;
    }
    Product p;
    if (!begin_product(&p, shares_b ? count * height : height, depth, width)) return DECLINED;
    p.adds = scale, p.scale = scale ? *scale : 1;
    list_matrix(p.a, a, shares_b ? last : 1);
    list_matrix(p.b, b, 1);
    list_matrix(p.c, c, shares_b ? last : 1);
    EACH(i, shares_b ? 1 : count) {
        p.a.data = matrix_at(a, i), p.b.data = matrix_at(b, i), p.c.data = matrix_at(c, i);
        multiply(&p);
    }
    release(&p.memory);
    return DONE;
}

Outcome matmul(const Node *node, Value **in, Value *out) {
    Size shape[MAX_RANK];
    Value a, b;
    if (!align(node, in, &a, &b, shape) || !allocate(out, NPY_FLOAT32, 4, a.rank, shape))
        return DECLINED;
    return multiply_stacks(&a, &b, out, NULL);
}

static bool is_zero(const Value *x) {
    EACH(axis, x->rank) if (x->strides[axis] || !x->shape[axis]) return false;
    return *(float *)x->data == 0;
}

/* The inputs are c, a, b and a scale. */
Outcome add_product(const Node *node, Value **in, Value *out) {
    Size shape[MAX_RANK];
    Value a, b;
    if (!align(node, in + 1, &a, &b, shape)) return DECLINED;
    if (may_overwrite(node, in, 0) && has_shape(in[0], a.rank, shape) && is_contiguous(in[0]))
        *out = shared(in[0]);
    else if (!allocate(out, NPY_FLOAT32, 4, a.rank, shape))
        return DECLINED;
    else if (is_zero(in[0]) && *(float *)in[3]->data == 1) /* a group's totals start at zero */
        return multiply_stacks(&a, &b, out, NULL);
    else if (!copy_into(out, in[0]))
        return DECLINED;
    return multiply_stacks(&a, &b, out, (float *)in[3]->data);
}
