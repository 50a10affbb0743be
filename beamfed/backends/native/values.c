/* Values, the memory that they share, and their conversion to and from Python objects. */
#include "machine.h"

#define ALIGNMENT 64
#define MOST_BYTES ((Size)1 << 46)
/* An array of up to this many bytes is copied, because a copy can be freed without Python's lock.
 */
#define MOST_COPIED 4096

static Buffer *new_buffer(Size bytes, PyObject *owner, bool is_writable) {
    Buffer *buffer = malloc(sizeof(Buffer) + ALIGNMENT + bytes);
    if (buffer) *buffer = (Buffer){1, Py_XNewRef(owner), is_writable, 0};
    return buffer;
}

static char *content_of(Buffer *buffer) {
    return (char *)(((uintptr_t)(buffer + 1) + ALIGNMENT - 1) & -(uintptr_t)ALIGNMENT);
}

static void release_buffer(Buffer *buffer) {
    if (--buffer->references) return;
    EACH(i, buffer->items) release((Value *)content_of(buffer) + i);
    if (buffer->owner) {
        PyGILState_STATE lock = PyGILState_Ensure();
        Py_DECREF(buffer->owner);
        PyGILState_Release(lock);
    }
    free(buffer);
}

Value shared(const Value *value) {
    value->buffer->references++;
    return *value;
}

void release(Value *value) {
    if (value->kind != NOTHING) release_buffer(value->buffer);
    value->kind = NOTHING;
}

Size size_of(const Value *x) {
    Size size = 1;
    EACH(axis, x->rank) size *= x->shape[axis];
    return size;
}

bool is_contiguous(const Value *x) {
    Size expected = x->itemsize;
    for (int axis = x->rank; axis--; expected *= x->shape[axis])
        if (x->shape[axis] != 1 && x->strides[axis] != expected) return !size_of(x);
    return true;
}

bool has_shape(const Value *x, int rank, const Size *shape) {
    return x->rank == rank && !memcmp(x->shape, shape, rank * sizeof(Size));
}

/* Allocates a contiguous tensor. If that fails the kernel declines, and NumPy reports the error. */
bool allocate(Value *out, int type, Size itemsize, int rank, const Size *shape) {
    if (rank > MAX_RANK) return false;
    Value x = {TENSOR, type, rank, itemsize};
    Size bytes = itemsize;
    for (int axis = rank; axis--;) {
        x.shape[axis] = shape[axis], x.strides[axis] = bytes;
        if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) return false;
    }
    if (bytes > MOST_BYTES || !(x.buffer = new_buffer(bytes, NULL, true))) return false;
    x.data = content_of(x.buffer);
    *out = x;
    return true;
}

bool allocate_list(Value *out, Size items) {
    if (!allocate(out, NPY_VOID, sizeof(Value), 1, &items)) return false;
    EACH(i, items) ((Value *)out->data)[i].kind = NOTHING;
    out->kind = LIST, out->buffer->items = items;
    return true;
}

bool make_contiguous(const Value *x, Value *out) {
    if (is_contiguous(x)) return *out = shared(x), true;
    return allocate(out, x->type, x->itemsize, x->rank, x->shape) && copy_into(out, x);
}

bool may_overwrite(const Node *node, Value **in, Size position) {
    const Buffer *buffer = in[position]->buffer;
    return node->is_last_use.at[position] && buffer->is_writable && buffer->references == 1;
}

bool read_integer(const Value *x, Size *found) {
    if (x->rank || (x->type != NPY_INT32 && x->type != NPY_INT64)) return false;
    *found = x->type == NPY_INT32 ? *(int32_t *)x->data : *(int64_t *)x->data;
    return true;
}

static bool is_plain(PyArrayObject *array) {
    int type = PyArray_TYPE(array);
    return (PyTypeNum_ISBOOL(type) || PyTypeNum_ISINTEGER(type) || PyTypeNum_ISFLOAT(type)) &&
           PyArray_ISBEHAVED_RO(array) && PyArray_NDIM(array) <= MAX_RANK;
}

static bool from_array(PyArrayObject *array, bool is_writable, Value *out) {
    Value x = {TENSOR, PyArray_TYPE(array), PyArray_NDIM(array), PyArray_ITEMSIZE(array)};
    x.data = PyArray_DATA(array);
    EACH(i, x.rank) x.shape[i] = PyArray_DIM(array, i), x.strides[i] = PyArray_STRIDE(array, i);
    if (PyArray_NBYTES(array) <= MOST_COPIED)
        return allocate(out, x.type, x.itemsize, x.rank, x.shape) && copy_into(out, &x);
    x.buffer = new_buffer(0, (PyObject *)array, is_writable && PyArray_ISWRITEABLE(array));
    if (x.buffer) *out = x;
    return x.buffer;
}

/* Converts a Python object. Returns false if memory ran out, and the caller must release `out` even
 * then. */
bool from_python(PyObject *object, bool is_writable, Value *out) {
    if (PyArray_IsScalar(object, Number) || PyArray_IsScalar(object, Bool)) {
        PyObject *array = PyArray_FromScalar(object, NULL);
        bool is_done = array && from_python(array, false, out);
        Py_XDECREF(array);
        return is_done;
    }
    if (PyArray_Check(object) && is_plain((PyArrayObject *)object))
        return from_array((PyArrayObject *)object, is_writable, out);
    if (PyList_Check(object)) {
        if (!allocate_list(out, PyList_GET_SIZE(object))) return false;
        EACH(i, out->shape[0])
            if (!from_python(PyList_GET_ITEM(object, i), false, (Value *)out->data + i))
                return false;
        return true;
    }
    Buffer *buffer = new_buffer(0, object, false);
    if (buffer) *out = (Value){.kind = OBJECT, .buffer = buffer};
    return buffer;
}

static void release_capsule(PyObject *capsule) {
    release_buffer(PyCapsule_GetPointer(capsule, NULL));
}

/* Converts a value to Python. An array is writable only if nothing else shares its memory. */
PyObject *to_python(const Value *x) {
    if (x->kind == OBJECT) return Py_NewRef(x->buffer->owner);
    if (x->kind == LIST) {
        PyObject *list = PyList_New(x->shape[0]);
        for (Size i = 0; list && i < x->shape[0]; i++) {
            PyObject *item = to_python((Value *)x->data + i);
            if (item) PyList_SET_ITEM(list, i, item);
            else Py_CLEAR(list);
        }
        return list;
    }
    bool is_sole = x->buffer->is_writable && x->buffer->references == 1 && is_contiguous(x);
    PyObject *base = PyCapsule_New(x->buffer, NULL, release_capsule);
    if (!base) return NULL;
    x->buffer->references++;
    PyObject *array = PyArray_New(&PyArray_Type, x->rank, x->shape, x->type, x->strides, x->data, 0,
                                  is_sole ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (!array) Py_DECREF(base);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, base) < 0) Py_CLEAR(array);
    return array;
}
