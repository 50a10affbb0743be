/* Ops that copy a tensor's elements into a new tensor, and ops that make indices. */
#include "machine.h"

static Outcome outcome(bool is_done) { return is_done ? DONE : DECLINED; }

static bool allocate_result(const Node *node, Value *out, int rank, const Size *shape) {
    return allocate(out, node->type, node->itemsize, rank, shape);
}

Outcome concat(const Node *node, Value **in, Value *out) {
    Size axis = node->attrs.at[0], start = 0;
    Value whole = along(in[0], axis, 0, 0);
    EACH(k, node->inputs.count) whole.shape[axis] += in[k]->shape[axis];
    if (!allocate_result(node, out, whole.rank, whole.shape)) return DECLINED;
    EACH(k, node->inputs.count) {
        Value part = along(out, axis, start, in[k]->shape[axis]);
        if (!has_shape(in[k], part.rank, part.shape) || !copy_into(&part, in[k])) return DECLINED;
        start += part.shape[axis];
    }
    return DONE;
}

Outcome stack(const Node *node, Value **in, Value *out) {
    if (in[0]->kind == TENSOR) return identity(node, in, out);
    const Value *items = (Value *)in[0]->data;
    if (in[0]->kind != LIST || !in[0]->shape[0] || items->kind != TENSOR) return DECLINED;
    Size shape[MAX_RANK + 1] = {in[0]->shape[0]};
    EACH(axis, items->rank) shape[axis + 1] = items->shape[axis];
    if (!allocate_result(node, out, items->rank + 1, shape)) return DECLINED;
    EACH(i, shape[0]) {
        Value row = row_of(out, i);
        bool fits = items[i].kind == TENSOR && has_shape(&items[i], row.rank, row.shape);
        if (!fits || !copy_into(&row, &items[i])) return DECLINED;
    }
    return DONE;
}

/* The attributes are the result's shape, and then the slices. */
Outcome unslice(const Node *node, Value **in, Value *out) {
    Size shape[MAX_RANK], rank = node->attrs.count / 4;
    Value part;
    if (!read_shape((Numbers){node->attrs.at, rank}, in + 1, shape) ||
        !allocate_result(node, out, rank, shape))
        return DECLINED;
    fill_zeros(out);
    return outcome(sliced(out, node->attrs.at + rank, &part) && copy_into(&part, in[0]));
}

/* Copies the indices to a contiguous array, and resolves negative indices. Returns false if an
 * index is out of range. */
static bool read_places(const Value *indices, Size length, Value *out) {
    Value given;
    if (!make_contiguous(indices, &given)) return false;
    bool is_valid = allocate(out, NPY_INTP, sizeof(Size), given.rank, given.shape);
    for (Size i = 0, count = size_of(&given); is_valid && i < count; i++) {
        Size at = given.itemsize == 4 ? ((int32_t *)given.data)[i] : ((int64_t *)given.data)[i];
        is_valid = at >= -length && at < length;
        ((Size *)out->data)[i] = at < 0 ? at + length : at;
    }
    release(&given);
    return is_valid;
}

/* Writes the shape of `x[indices]` to `shape`, and returns its rank. */
static int taken_shape(const Value *x, const Value *indices, Size *shape) {
    EACH(axis, indices->rank) shape[axis] = indices->shape[axis];
    EACH(axis, x->rank - 1) shape[indices->rank + axis] = x->shape[axis + 1];
    return indices->rank + x->rank - 1;
}

/* `gather` and `scatter_add` work only along the first axis. */
Outcome gather(const Node *node, Value **in, Value *out) {
    Value places = {NOTHING}, table = {NOTHING}, row = row_of(in[0], 0);
    Size shape[2 * MAX_RANK], bytes = size_of(&row) * node->itemsize, count = size_of(in[1]);
    bool is_valid = read_places(in[1], in[0]->shape[0], &places) &&
                    (is_contiguous(&row) ? (table = shared(in[0]), true)
                                         : make_contiguous(in[0], &table)) &&
                    allocate_result(node, out, taken_shape(in[0], in[1], shape), shape);
    for (Size i = 0; is_valid && i < count; i++)
        memcpy(out->data + i * bytes,
               table.data + ((Size *)places.data)[i] * table.strides[0], bytes);
    release(&places), release(&table);
    return outcome(is_valid);
}

Outcome scatter_add(const Node *node, Value **in, Value *out) {
    Value places = {NOTHING}, updates = {NOTHING}, row = row_of(in[0], 0);
    Size shape[2 * MAX_RANK], width = size_of(&row), count = size_of(in[1]);
    bool is_valid = has_shape(in[2], taken_shape(in[0], in[1], shape), shape) &&
                    read_places(in[1], in[0]->shape[0], &places) &&
                    make_contiguous(in[2], &updates) &&
                    allocate_result(node, out, in[0]->rank, in[0]->shape) && copy_into(out, in[0]);
    for (Size i = 0; is_valid && i < count; i++) {
        float *target = (float *)out->data + ((Size *)places.data)[i] * width;
        EACH(j, width) target[j] += ((float *)updates.data)[i * width + j];
    }
    release(&places), release(&updates);
    return outcome(is_valid);
}

Outcome range(const Node *node, Value **in, Value *out) {
    Size start, stop, step;
    if (!read_integer(in[0], &start) || !read_integer(in[1], &stop) ||
        !read_integer(in[2], &step) || step < 1)
        return DECLINED;
    Size count = stop > start ? (stop - start + step - 1) / step : 0;
    if (!allocate_result(node, out, 1, &count)) return DECLINED;
    EACH(i, count) ((int32_t *)out->data)[i] = start + i * step;
    return DONE;
}

Outcome random_bits(const Node *node, Value **in, Value *out) {
    Size shape[2 * MAX_RANK], each = 1, keys = size_of(in[0]);
    EACH(axis, in[0]->rank) shape[axis] = in[0]->shape[axis];
    if (!is_contiguous(in[0]) || !read_shape(node->attrs, in + 1, shape + in[0]->rank) ||
        !allocate_result(node, out, in[0]->rank + node->attrs.count, shape))
        return DECLINED;
    EACH(axis, node->attrs.count) each *= shape[in[0]->rank + axis];
    EACH(key, keys) EACH(i, each)
        ((uint64_t *)out->data)[key * each + i] =
            mix(((uint64_t *)in[0]->data)[key] + (i + 1) * GOLDEN);
    return DONE;
}

typedef struct {
    uint64_t key;
    int32_t place;
} Ranked;

static int compare_ranked(const void *first, const void *second) {
    const Ranked *a = first, *b = second;
    return a->key == b->key ? a->place - b->place : a->key < b->key ? -1 : 1;
}

/* Sorts uint64 keys along the last axis. Rows are shuffled by sorting random bits. */
Outcome argsort(const Node *node, Value **in, Value *out) {
    Size length = in[0]->shape[in[0]->rank - 1], total = size_of(in[0]);
    Value line;
    if (!is_contiguous(in[0]) || length > INT32_MAX ||
        !allocate_result(node, out, in[0]->rank, in[0]->shape) ||
        !allocate(&line, NPY_VOID, sizeof(Ranked), 1, &length))
        return DECLINED;
    Ranked *ranked = (Ranked *)line.data;
    for (Size start = 0; start < total; start += length) {
        EACH(i, length) ranked[i] = (Ranked){((uint64_t *)in[0]->data)[start + i], i};
        qsort(ranked, length, sizeof(Ranked), compare_ranked);
        EACH(i, length) ((int32_t *)out->data)[start + i] = ranked[i].place;
    }
    release(&line);
    return DONE;
}
