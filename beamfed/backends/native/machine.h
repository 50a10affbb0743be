/* A small interpreter that runs a function's nodes in order, without Python's global interpreter
 * lock. The values of one call live in a frame, which has a numbered slot for each value.
 *
 * A kernel here handles only the common case of its op. In any other case, and on any invalid
 * input, it declines before it has changed anything. The interpreter then takes the lock and calls
 * the op's NumPy kernel, which computes the result or raises the usual error.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL beamfed_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <Python.h>
#include <numpy/arrayobject.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The kernels are built only for Linux, so that those which a driver stages can also run on a
 * cluster's workers. */
#if !defined(__x86_64__) || !defined(__linux__)
#error "The C kernels are for Linux on x86-64. Elsewhere beamfed computes with NumPy alone."
#endif
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma")))

/* These load or store a vector of eight floats, or only its first `count` if that is fewer. */
#define FIRST_LANES(count) \
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD_FEW(at, count) \
    ((count) >= 8 ? _mm256_loadu_ps(at) : _mm256_maskload_ps(at, FIRST_LANES(count)))
#define STORE_FEW(at, count, x) \
    ((count) >= 8 ? _mm256_storeu_ps(at, x) : _mm256_maskstore_ps(at, FIRST_LANES(count), x))

#define MAX_RANK 8
#define MAX_OPERANDS 4
#define NONE NPY_MIN_INTP /* Python's None among an op's attributes */
#define EACH(i, count) for (Size i = 0; i < (count); i++)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

typedef npy_intp Size;

/* Reference-counted memory that values share. If it has an owner, the memory belongs to that Python
 * object. Otherwise the memory directly follows this header. */
typedef struct {
    atomic_long references;
    PyObject *owner;
    bool is_writable;
    Size items; /* the number of values in it, if it holds a list */
} Buffer;

/* An OBJECT is a Python object that the kernels cannot read, such as an array of text. */
typedef enum { NOTHING, TENSOR, LIST, OBJECT } Kind;

typedef struct {
    Kind kind;
    int type, rank; /* `type` is NumPy's number for the dtype */
    Size itemsize;
    Buffer *buffer;
    char *data;
    Size shape[MAX_RANK], strides[MAX_RANK]; /* strides are in bytes */
} Value;

/* An inner loop, with the same signature as those of NumPy's ufuncs. */
typedef struct {
    void (*run)(char **operands, const Size *count, const Size *strides, void *data);
    void *data;
} Loop;

typedef struct {
    const Size *at;
    Size count;
} Numbers;

typedef enum { DECLINED, DONE, FAILED } Outcome; /* after a failure, Python's error is set */
typedef struct Node Node;
typedef Outcome Kernel(const Node *node, Value **in, Value *out);

struct Node {
    Kernel *kernel;
    Numbers inputs, outputs, freed; /* slots in the frame; a constant's is negative */
    Numbers is_last_use;            /* for each input, whether nothing reads it afterwards */
    Numbers declared;               /* each input's dtype and rank, if all must be tensors */
    Numbers attrs;
    int type;                       /* the dtype of the first output */
    Size itemsize;
    Loop loop;
    struct Program *body;
    PyObject *fallback;
};

/* SplitMix64, as in graph/ops/random.py. */
#define GOLDEN UINT64_C(0x9E3779B97F4A7C15)
static inline uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

/* values.c */
Value shared(const Value *value);
void release(Value *value);
Size size_of(const Value *x);
bool is_contiguous(const Value *x);
bool has_shape(const Value *x, int rank, const Size *shape);
bool allocate(Value *out, int type, Size itemsize, int rank, const Size *shape);
bool allocate_list(Value *out, Size items);
bool make_contiguous(const Value *x, Value *out);
bool may_overwrite(const Node *node, Value **in, Size position);
bool read_integer(const Value *x, Size *found);
bool from_python(PyObject *object, bool is_writable, Value *out);
PyObject *to_python(const Value *value);

/* views.c */
bool broadcast(const Value *x, int rank, const Size *shape, Value *view);
bool read_shape(Numbers dims, Value **sizes, Size *shape);
Value along(const Value *x, Size axis, Size start, Size length);
Value row_of(const Value *x, Size row);
bool sliced(const Value *x, const Size *slices, Value *view);
Kernel batch, broadcast_to, check, identity, rearrange, reshape, size, slice, split;

/* elementwise.c */
extern Loop exp_of_floats;
bool copy_into(const Value *target, const Value *source);
void fill_zeros(const Value *contiguous);
Kernel cast, cross_entropy, fold_in, reduce, relu, relu_gradient, choose, sigmoid, sum_to, ufunc;

/* indexing.c */
Kernel argsort, concat, gather, random_bits, range, scatter_add, stack, unslice;

/* products.c. Element (i, j) of a matrix is data[rows[i] + columns[j]]. */
typedef struct {
    float *data;
    Size *rows, *columns;
} Matrix;

typedef struct {
    Matrix a, b, c;
    Size height, depth, width;
    float scale;
    bool adds; /* c += scale * a b, or else c = a b */
    Value memory;
} Product;

extern bool uses_avx512;
bool begin_product(Product *product, Size height, Size depth, Size width);
void list_offsets(Size *offsets, int rank, const Size *shape, const Size *strides);
void multiply(const Product *product);
typedef struct {
    float weight;
    int32_t offset;
} Term;
void add_terms(float *target, Size length, const float *source, const Term *terms, Size count);
Kernel add_product, matmul;

/* images.c */
Kernel convolve, convolve_to_filter, convolve_to_input, max_pool, max_unpool;
