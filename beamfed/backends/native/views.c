/* Ops that return a view of a tensor's memory in another shape.
 *
 * The helpers return views that borrow their memory, and hold no reference to it. An axis in a
 * node's attributes is never negative.
 */
#include "machine.h"

bool broadcast(const Value *x, int rank, const Size *shape, Value *view) {
    Value wide = *x;
    if (rank < x->rank || rank > MAX_RANK) return false;
    wide.rank = rank;
    EACH(axis, rank) {
        Size own = axis - (rank - x->rank), length = own < 0 ? 1 : x->shape[own];
        if (shape[axis] < 0 || (length != 1 && length != shape[axis])) return false;
        wide.shape[axis] = shape[axis], wide.strides[axis] = length == 1 ? 0 : x->strides[own];
    }
    *view = wide;
    return true;
}

/* Fills `shape` from `dims`, and replaces each NONE with the next value of `sizes`. */
bool read_shape(Numbers dims, Value **sizes, Size *shape) {
    Size total = 1;
    EACH(axis, dims.count) {
        shape[axis] = dims.at[axis];
        if (shape[axis] == NONE && !read_integer(*sizes++, &shape[axis])) return false;
        if (shape[axis] && __builtin_mul_overflow(total, shape[axis], &total)) return false;
    }
    return true;
}

Value along(const Value *x, Size axis, Size start, Size length) {
    Value view = *x;
    view.data += start * x->strides[axis], view.shape[axis] = length;
    return view;
}

Value row_of(const Value *x, Size row) {
    if (x->kind == LIST) return ((Value *)x->data)[row];
    Value view = along(x, 0, row, 1);
    view.rank--;
    EACH(i, view.rank) view.shape[i] = x->shape[i + 1], view.strides[i] = x->strides[i + 1];
    return view;
}

/* `slices` has a start, a stop and a step for each axis. */
bool sliced(const Value *x, const Size *slices, Value *view) {
    *view = *x;
    EACH(axis, x->rank) {
        Size start = slices[3 * axis], stop = slices[3 * axis + 1], step = slices[3 * axis + 2];
        step = step == NONE ? 1 : step;
        if (!step) return false;
        if (start == NONE) start = step > 0 ? 0 : NPY_MAX_INTP;
        if (stop == NONE && step > 0) stop = NPY_MAX_INTP;
        Size length = PySlice_AdjustIndices(x->shape[axis], &start, &stop, step);
        *view = along(view, axis, length ? start : 0, length);
        view->strides[axis] *= length > 1 ? step : 1;
    }
    return true;
}

static Outcome give(const Value *view, Value *out) {
    *out = shared(view);
    return DONE;
}

Outcome identity(const Node *node, Value **in, Value *out) { return give(in[0], out); }

Outcome check(const Node *node, Value **in, Value *out) {
    const Value *condition = in[1];
    if (condition->kind != TENSOR || condition->type != NPY_BOOL || !is_contiguous(condition))
        return DECLINED;
    return memchr(condition->data, 0, size_of(condition)) ? DECLINED : give(in[0], out);
}

Outcome size(const Node *node, Value **in, Value *out) {
    Size axis = node->attrs.at[0], found = axis == NONE ? size_of(in[0]) : in[0]->shape[axis];
    if (found > INT32_MAX || !allocate(out, NPY_INT32, 4, 0, NULL)) return DECLINED;
    *(int32_t *)out->data = found;
    return DONE;
}

Outcome reshape(const Node *node, Value **in, Value *out) {
    Size shape[MAX_RANK], known = 1, total = size_of(in[0]), *open = NULL;
    int rank = node->attrs.count;
    if (!read_shape(node->attrs, in + 1, shape)) return DECLINED;
    EACH(axis, rank) {
        if (shape[axis] == -1 && !open) open = &shape[axis];
        else if (shape[axis] < 0) return DECLINED;
        else known *= shape[axis];
    }
    if (open ? !known || total % known : known != total) return DECLINED;
    if (open) *open = total / known;
    if (has_shape(in[0], rank, shape)) return give(in[0], out);
    if (!make_contiguous(in[0], out)) return DECLINED;
    out->rank = rank;
    for (Size axis = rank, stride = out->itemsize; axis--; stride *= shape[axis])
        out->shape[axis] = shape[axis], out->strides[axis] = stride;
    return DONE;
}

Outcome broadcast_to(const Node *node, Value **in, Value *out) {
    Size shape[MAX_RANK];
    Value view;
    bool fits = read_shape(node->attrs, in + 1, shape) &&
                broadcast(in[0], node->attrs.count, shape, &view);
    return fits ? give(&view, out) : DECLINED;
}

/* Transposes, squeezes and expands. The attributes give the input's axis for each axis of the
 * result, or NONE for a new axis. */
Outcome rearrange(const Node *node, Value **in, Value *out) {
    Value view = *in[0];
    unsigned kept = 0;
    view.rank = node->attrs.count;
    EACH(axis, view.rank) {
        Size source = node->attrs.at[axis];
        view.shape[axis] = source == NONE ? 1 : in[0]->shape[source];
        view.strides[axis] = source == NONE ? 0 : in[0]->strides[source];
        kept |= source == NONE ? 0 : 1u << source;
    }
    EACH(axis, in[0]->rank) if (!(kept >> axis & 1) && in[0]->shape[axis] != 1) return DECLINED;
    return give(&view, out);
}

Outcome slice(const Node *node, Value **in, Value *out) {
    Value view;
    return sliced(in[0], node->attrs.at, &view) ? give(&view, out) : DECLINED;
}

Outcome split(const Node *node, Value **in, Value *out) {
    Size axis = node->attrs.at[0], length = in[0]->shape[axis] / node->outputs.count;
    if (in[0]->shape[axis] % node->outputs.count) return DECLINED;
    EACH(i, node->outputs.count) {
        Value part = along(in[0], axis, i * length, length);
        out[i] = shared(&part);
    }
    return DONE;
}

Outcome batch(const Node *node, Value **in, Value *out) {
    Size axis = node->attrs.at[0], most = node->attrs.at[1], rows = in[0]->shape[axis];
    if (!allocate_list(out, rows / most + (rows % most > 0))) return DECLINED;
    EACH(i, out->shape[0]) {
        Value part = along(in[0], axis, i * most, LESSER(most, rows - i * most));
        ((Value *)out->data)[i] = shared(&part);
    }
    return DONE;
}
