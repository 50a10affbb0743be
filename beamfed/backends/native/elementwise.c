/* Ops that work element by element, and reductions. Most of their arithmetic is NumPy's own. */
#include "machine.h"

#include <math.h>

#define LOOP(name) \
    AVX2 static void name(char **at, const Size *count, const Size *strides, void *data)
#define ITEM(type, operand) (*(type *)(at[operand] + i * strides[operand]))

Loop exp_of_floats;

/* Lists the axes of `x` in `order`, from the longest stride to the shortest. */
static void order_axes(const Value *x, int *order) {
    EACH(axis, x->rank) {
        int at = axis;
        for (; at && labs(x->strides[order[at - 1]]) < labs(x->strides[axis]); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

/* Runs the loop over operands of one shape, in the order in which `lead` lies in memory. */
static void walk(Loop loop, int count, const Value *operands, const Value *lead) {
    Size shape[MAX_RANK] = {1}, strides[MAX_RANK][MAX_OPERANDS] = {{0}}, place[MAX_RANK] = {0};
    int order[MAX_RANK], rank = 0;
    order_axes(lead, order);
    /* Start at the innermost axis, and merge each axis that continues the previous one in memory.
     */
    for (int i = lead->rank; i--;) {
        Size axis = order[i], length = lead->shape[axis];
        if (length == 0) return;
        if (length == 1) continue;
        bool continues = rank > 0;
        for (int k = 0; continues && k < count; k++)
            continues = operands[k].strides[axis] == strides[rank - 1][k] * shape[rank - 1];
        if (continues) {
            shape[rank - 1] *= length;
        } else {
            EACH(k, count) strides[rank][k] = operands[k].strides[axis];
            shape[rank++] = length;
        }
    }
    char *at[MAX_OPERANDS], *given[MAX_OPERANDS];
    EACH(k, count) at[k] = operands[k].data;
    for (int axis = 0; axis < rank || !axis;) {
        memcpy(given, at, sizeof at); /* a loop may move its pointers */
        loop.run(given, shape, strides[0], loop.data);
        for (axis = 1; axis < rank && ++place[axis] == shape[axis]; place[axis++] = 0)
            EACH(k, count) at[k] -= strides[axis][k] * (shape[axis] - 1);
        if (axis < rank) EACH(k, count) at[k] += strides[axis][k];
    }
}

LOOP(copy_items) {
    Size itemsize = (Size)data, n = *count, from = strides[0], to = strides[1];
    char *source = at[0], *target = at[1];
    if (from == itemsize && to == itemsize) memcpy(target, source, n * itemsize);
    else if (itemsize == 4) EACH(i, n) memcpy(target + i * to, source + i * from, 4);
    else EACH(i, n) memcpy(target + i * to, source + i * from, itemsize);
}

/* Copies `source` into `target`, with broadcasting. Returns false if they do not fit. */
bool copy_into(const Value *target, const Value *source) {
    Value operands[] = {*source, *target};
    if (source->type != target->type || !broadcast(source, target->rank, target->shape, operands))
        return false;
    walk((Loop){copy_items, (void *)target->itemsize}, 2, operands, target);
    return true;
}

void fill_zeros(const Value *x) { memset(x->data, 0, size_of(x) * x->itemsize); }

static bool is_spread(const Value *x) {
    EACH(axis, x->rank) if (x->shape[axis] > 1 && !x->strides[axis]) return true;
    return false;
}

/* Applies the loop element by element. The result has the memory layout of the first input that is
 * not broadcast, and reuses an input's buffer if one may be overwritten. */
static Outcome map(Loop loop, const Node *node, Value **in, Value *out) {
    Size count = node->inputs.count, shape[MAX_RANK], strides[MAX_RANK];
    Value operands[MAX_OPERANDS], *lead = NULL;
    int rank = 0, order[MAX_RANK];
    EACH(k, count) rank = in[k]->rank > rank ? in[k]->rank : rank;
    EACH(axis, rank) shape[axis] = 1;
    EACH(k, count) EACH(axis, in[k]->rank)
        if (in[k]->shape[axis] != 1) shape[rank - in[k]->rank + axis] = in[k]->shape[axis];
    EACH(k, count) {
        if (!broadcast(in[k], rank, shape, &operands[k])) return DECLINED;
        if (!lead && !is_spread(&operands[k])) lead = &operands[k];
    }
    EACH(axis, rank) order[axis] = axis;
    if (lead) order_axes(lead, order);
    for (Size i = rank, stride = node->itemsize; i--; stride *= shape[order[i]])
        strides[order[i]] = stride;
    for (Size k = 0; k < count && out->kind == NOTHING; k++) {
        bool fits = in[k]->type == node->type && may_overwrite(node, in, k);
        EACH(axis, rank) fits &= shape[axis] == 1 || operands[k].strides[axis] == strides[axis];
        if (fits) *out = shared(&operands[k]);
    }
    if (out->kind == NOTHING && !allocate(out, node->type, node->itemsize, rank, shape))
        return DECLINED;
    memcpy(out->strides, strides, rank * sizeof(Size));
    operands[count] = *out;
    walk(loop, count + 1, operands, out);
    return DONE;
}

Outcome ufunc(const Node *node, Value **in, Value *out) { return map(node->loop, node, in, out); }

LOOP(relu_items) {
    float *x = (float *)at[0], *y = (float *)at[1];
    if (strides[0] == 4) EACH(i, *count) y[i] = x[i] <= 0 ? 0 : x[i];
    else EACH(i, *count) y[i] = ITEM(float, 0) <= 0 ? 0 : ITEM(float, 0);
}

LOOP(relu_gradient_items) {
    float *g = (float *)at[0], *x = (float *)at[1], *y = (float *)at[2];
    if (strides[0] == 4 && strides[1] == 4) EACH(i, *count) y[i] = g[i] * (x[i] > 0);
    else EACH(i, *count) y[i] = ITEM(float, 0) * (ITEM(float, 1) > 0);
}

static void exponentiate(float *x, Size count) {
    exp_of_floats.run((char *[]){(char *)x, (char *)x}, &count, (Size[]){4, 4}, exp_of_floats.data);
}

LOOP(sigmoid_items) {
    float *x = (float *)at[0], *y = (float *)at[1];
    if (strides[0] == 4) EACH(i, *count) y[i] = -x[i];
    else EACH(i, *count) y[i] = -ITEM(float, 0);
    exponentiate(y, *count);
    EACH(i, *count) y[i] = 1 / (1 + y[i]);
}

LOOP(fold_in_items) {
    EACH(i, *count) ITEM(uint64_t, 2) = mix(mix(ITEM(uint64_t, 0) + GOLDEN) ^ ITEM(uint64_t, 1));
}

LOOP(choose_items) {
    if (strides[0]) {
        EACH(i, *count) memmove(&ITEM(char, 3), &ITEM(char, ITEM(char, 0) ? 1 : 2), (Size)data);
        return;
    }
    int chosen = *at[0] ? 1 : 2;
    if (at[chosen] != at[3])
        copy_items((char *[]){at[chosen], at[3]}, count,
                   (Size[]){strides[chosen], strides[3]}, data);
}

/* `_cast` in rules.py lists the same dtypes. */
#define SOURCES(X, to)                                                                    \
    X(NPY_BOOL, bool, to) X(NPY_UINT8, uint8_t, to) X(NPY_INT32, int32_t, to)             \
    X(NPY_INT64, int64_t, to) X(NPY_FLOAT32, float, to) X(NPY_FLOAT64, double, to)
#define CONVERT(number, from, to)                                                         \
    if ((Size)data == number) {                                                           \
        if (strides[0] == sizeof(from)) EACH(i, n) y[i] = ((from *)x)[i];                 \
        else EACH(i, n) y[i] = *(from *)(x + i * strides[0]);                             \
    }
#define CAST_TO(to)                                                                       \
    LOOP(cast_to_##to) {                                                                  \
        const char *x = at[0];                                                            \
        to *y = (to *)at[1];                                                              \
        const Size n = *count;                                                            \
        SOURCES(CONVERT, to)                                                              \
    }
CAST_TO(int32_t)
CAST_TO(int64_t)
CAST_TO(uint64_t)
CAST_TO(float)
CAST_TO(double)

#define MAPPING(name)                                                      \
    Outcome name(const Node *node, Value **in, Value *out) {               \
        return map((Loop){name##_items, (void *)node->itemsize}, node, in, out); \
    }
MAPPING(relu)
MAPPING(relu_gradient)
MAPPING(sigmoid)
MAPPING(fold_in)
MAPPING(choose)

Outcome cast(const Node *node, Value **in, Value *out) {
    Loop loop = {cast_to_double, (void *)(Size)in[0]->type};
    if (node->type == NPY_INT32) loop.run = cast_to_int32_t;
    if (node->type == NPY_INT64) loop.run = cast_to_int64_t;
    if (node->type == NPY_UINT64) loop.run = cast_to_uint64_t;
    if (node->type == NPY_FLOAT32) loop.run = cast_to_float;
    return map(loop, node, in, out);
}

/* Reduces `x` into `out`, which must broadcast to the shape of `x`. */
static Outcome fold(Loop loop, const Value *x, Value *out) {
    Value operands[] = {*out, *x, *out};
    if (!broadcast(out, x->rank, x->shape, &operands[0])) return DECLINED;
    operands[2] = operands[0];
    walk(loop, 3, operands, x);
    return DONE;
}

/* The attributes are a bit mask of the reduced axes, whether those axes are kept with length 1, and
 * the bytes of the reduction's identity. */
Outcome reduce(const Node *node, Value **in, Value *out) {
    Size axes = node->attrs.at[0], shape[MAX_RANK];
    Value start = {TENSOR, node->type, 0, node->itemsize, .data = (char *)&node->attrs.at[2]};
    EACH(axis, in[0]->rank) shape[axis] = axes >> axis & 1 ? 1 : in[0]->shape[axis];
    if (!allocate(out, node->type, node->itemsize, in[0]->rank, shape)) return DECLINED;
    copy_into(out, &start);
    fold(node->loop, in[0], out);
    out->rank = 0;
    EACH(axis, in[0]->rank) if (node->attrs.at[1] || !(axes >> axis & 1))
        out->shape[out->rank] = shape[axis], out->strides[out->rank++] = out->strides[axis];
    return DONE;
}

Outcome sum_to(const Node *node, Value **in, Value *out) {
    Size shape[MAX_RANK], rank = node->attrs.count;
    if (!read_shape(node->attrs, in + 1, shape)) return DECLINED;
    if (has_shape(in[0], rank, shape)) return identity(node, in, out);
    if (!allocate(out, node->type, node->itemsize, rank, shape)) return DECLINED;
    fill_zeros(out);
    return fold(node->loop, in[0], out);
}

/* The number of partial results. They let the compiler vectorize without reordering operations. */
#define LANES 8

AVX2 static float largest_of(const float *x, Size count) {
    float most[LANES], found = x[0];
    Size whole = count - count % LANES;
    EACH(lane, LANES) most[lane] = found;
    for (Size i = 0; i < whole; i += LANES)
        EACH(lane, LANES) most[lane] = x[i + lane] > most[lane] ? x[i + lane] : most[lane];
    EACH(lane, LANES) found = most[lane] > found ? most[lane] : found;
    for (Size i = whole; i < count; i++) found = x[i] > found ? x[i] : found;
    return found;
}

/* `add` is NumPy's addition loop. It sums pairwise, which a large vocabulary needs for accuracy. */
AVX2 static void cross_entropy_rows(Loop add, const float *logits, const int32_t *labels, Size rows,
                                    Size classes, float *loss, float *slopes) {
    EACH(row, rows) {
        const float *x = logits + row * classes, most = largest_of(x, classes);
        EACH(i, classes) slopes[row * classes + i] = x[i] - most;
        loss[row] = slopes[row * classes + labels[row]];
    }
    exponentiate(slopes, rows * classes);
    EACH(row, rows) {
        float *weights = slopes + row * classes, sum = 0;
        char *operands[] = {(char *)&sum, (char *)weights, (char *)&sum};
        add.run(operands, &(Size){classes}, (Size[]){0, 4, 0}, add.data);
        const float total = sum;
        loss[row] = logf(total) - loss[row];
        EACH(i, classes) weights[i] /= total;
        weights[labels[row]] -= 1;
    }
}

Outcome cross_entropy(const Node *node, Value **in, Value *out) {
    Value logits = {NOTHING}, labels = {NOTHING};
    Size rank = in[1]->rank, classes = in[0]->shape[rank], rows = size_of(in[1]);
    bool is_valid = has_shape(in[1], rank, in[0]->shape) && make_contiguous(in[0], &logits) &&
                    make_contiguous(in[1], &labels) &&
                    allocate(&out[0], NPY_FLOAT32, 4, rank, logits.shape) &&
                    allocate(&out[1], NPY_FLOAT32, 4, rank + 1, logits.shape);
    for (Size row = 0; is_valid && row < rows; row++)
        is_valid = ((int32_t *)labels.data)[row] >= 0 && ((int32_t *)labels.data)[row] < classes;
    if (is_valid)
        cross_entropy_rows(node->loop, (float *)logits.data, (int32_t *)labels.data, rows, classes,
                           (float *)out[0].data, (float *)out[1].data);
    release(&logits), release(&labels);
    return is_valid ? DONE : DECLINED;
}
