/* The extension module. `program.py` builds a `Program`, which is then called like a function. */
#define IMPORTS_NUMPY
#include "machine.h"

#include <numpy/ufuncobject.h>

/* Each run records this version. Increase it whenever a kernel's results change in any bit, or the
 * layout of a node changes. */
#define VERSION 1

typedef struct Program {
    PyObject_HEAD
    PyObject *description; /* owns everything that the nodes point to */
    Size slots, node_count;
    Numbers is_donated, results; /* `is_donated` has an entry for each parameter */
    Value constants;
    Node *nodes;
} Program;

static Value *slot_of(const Program *program, Value *frame, Size slot) {
    return slot < 0 ? (Value *)program->constants.data + ~slot : frame + slot;
}

static PyObject *to_list(Value **values, Size count) {
    PyObject *list = PyList_New(count);
    for (Size i = 0; list && i < count; i++) {
        PyObject *item = to_python(values[i]);
        if (item) PyList_SET_ITEM(list, i, item);
        else Py_CLEAR(list);
    }
    return list;
}

static Outcome fall_back(const Node *node, Value **in, Value *out) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *inputs = to_list(in, node->inputs.count);
    PyObject *found = inputs ? PyObject_CallOneArg(node->fallback, inputs) : NULL;
    bool is_done = found && PyList_Check(found) && PyList_GET_SIZE(found) == node->outputs.count;
    for (Size i = 0; is_done && i < node->outputs.count; i++)
        is_done = from_python(PyList_GET_ITEM(found, i), false, &out[i]);
    if (!is_done && !PyErr_Occurred()) PyErr_NoMemory();
    Py_XDECREF(inputs);
    Py_XDECREF(found);
    PyGILState_Release(lock);
    return is_done ? DONE : FAILED;
}

/* Checks that each input is a tensor of the declared dtype and rank, which the kernels rely on. */
static bool is_as_declared(const Node *node, Value **in) {
    EACH(i, node->declared.count / 2)
        if (in[i]->kind != TENSOR || in[i]->type != node->declared.at[2 * i] ||
            in[i]->rank != node->declared.at[2 * i + 1])
            return false;
    return true;
}

/* Runs all of the nodes, and returns false if one fails. The frame starts with the arguments, and
 * each node's outputs have consecutive slots. */
static bool run_nodes(const Program *program, Value *frame, Value **in) {
    EACH(n, program->node_count) {
        const Node *node = &program->nodes[n];
        Value *out = frame + node->outputs.at[0];
        EACH(i, node->inputs.count) in[i] = slot_of(program, frame, node->inputs.at[i]);
        bool applies = node->kernel && is_as_declared(node, in);
        Outcome outcome = applies ? node->kernel(node, in, out) : DECLINED;
        if (outcome == DECLINED) {
            EACH(i, node->outputs.count) release(&out[i]);
            outcome = fall_back(node, in, out);
        }
        if (outcome == FAILED) return false;
        EACH(i, node->freed.count) release(&frame[node->freed.at[i]]);
    }
    return true;
}

/* Allocates a frame, followed by room for pointers to any node's inputs or to the results. */
static Value *new_frame(const Program *program) {
    Size most = program->results.count;
    EACH(n, program->node_count)
        if (program->nodes[n].inputs.count > most) most = program->nodes[n].inputs.count;
    return calloc(1, program->slots * sizeof(Value) + (most + 1) * sizeof(Value *));
}

static Value **pointers_of(const Program *program, Value *frame) {
    return (Value **)(frame + program->slots);
}

static void clear_frame(const Program *program, Value *frame) {
    EACH(slot, program->slots) release(&frame[slot]);
}

/* Runs a loop. The inputs are the carry, the sequences, and then the values that all steps share.
 */
static Outcome scan(const Node *node, Value **in, Value *out) {
    const Program *body = node->body;
    Size carried = node->attrs.at[0], end = carried + node->attrs.at[1];
    Size steps = in[carried]->shape[0];
    for (Size i = carried; i < end; i++)
        if (in[i]->kind == OBJECT || !in[i]->rank || in[i]->shape[0] != steps) return DECLINED;
    for (Size i = carried; i < node->outputs.count; i++)
        if (!allocate_list(&out[i], steps)) return DECLINED;
    Value *frame = new_frame(body);
    if (!frame) return DECLINED;
    EACH(i, carried) {
        out[i] = shared(in[i]);
        if (node->is_last_use.at[i]) release(in[i]); /* so that the first step may overwrite it */
    }
    bool is_sound = true;
    for (Size step = 0; is_sound && step < steps; step++) {
        Size row = node->attrs.at[2] ? steps - 1 - step : step;
        EACH(i, carried) frame[i] = out[i], out[i].kind = NOTHING;
        for (Size i = carried; i < node->inputs.count; i++) {
            Value given = i < end ? row_of(in[i], row) : *in[i];
            frame[i] = shared(&given);
        }
        is_sound = run_nodes(body, frame, pointers_of(body, frame));
        for (Size i = 0; is_sound && i < node->outputs.count; i++) {
            Value *target = i < carried ? &out[i] : (Value *)out[i].data + row;
            *target = shared(slot_of(body, frame, body->results.at[i]));
        }
        clear_frame(body, frame);
    }
    free(frame);
    return is_sound ? DONE : FAILED;
}

static bool make_writable(PyObject *list, Size place) {
    PyArrayObject *array = (PyArrayObject *)PyList_GET_ITEM(list, place);
    if (!PyArray_Check(array) || (PyArray_ISWRITEABLE(array) && PyArray_TYPE(array) != NPY_OBJECT))
        return true;
    PyObject *copy = PyArray_NewCopy(array, NPY_CORDER);
    return copy && PyList_SetItem(list, place, copy) == 0;
}

static PyObject *call(Program *program, PyObject *arguments, PyObject *keywords) {
    if (PyTuple_GET_SIZE(arguments) != program->is_donated.count)
        return PyErr_Format(PyExc_TypeError, "It takes %zd arguments.", program->is_donated.count);
    Value *frame = new_frame(program);
    if (!frame) return PyErr_NoMemory();
    Value **pointers = pointers_of(program, frame);
    bool is_sound = true;
    for (Size i = 0; is_sound && i < program->is_donated.count; i++)
        is_sound =
            from_python(PyTuple_GET_ITEM(arguments, i), program->is_donated.at[i], frame + i);
    /* Freeing an argument's buffer needs Python's lock, so we keep each argument that is not
     * donated until the end. */
    Value held = {NOTHING};
    if ((is_sound = is_sound && allocate_list(&held, program->is_donated.count))) {
        EACH(i, held.shape[0])
            if (!program->is_donated.at[i]) ((Value *)held.data)[i] = shared(&frame[i]);
        Py_BEGIN_ALLOW_THREADS
        is_sound = run_nodes(program, frame, pointers);
        Py_END_ALLOW_THREADS
    }
    EACH(i, program->results.count) pointers[i] = slot_of(program, frame, program->results.at[i]);
    PyObject *results = is_sound ? to_list(pointers, program->results.count) : NULL;
    for (Size i = 0; results && i < LESSER(program->is_donated.count, program->results.count); i++)
        if (program->is_donated.at[i] && !make_writable(results, i)) Py_CLEAR(results);
    clear_frame(program, frame), release(&held), free(frame);
    return results || PyErr_Occurred() ? results : PyErr_NoMemory();
}

#define KERNEL(name) {#name, name}
static const struct {
    const char *name;
    Kernel *kernel;
} KERNELS[] = {
    KERNEL(add_product), KERNEL(argsort), KERNEL(batch), KERNEL(broadcast_to), KERNEL(cast),
    KERNEL(check), KERNEL(choose), KERNEL(concat), KERNEL(convolve), KERNEL(convolve_to_filter),
    KERNEL(convolve_to_input), KERNEL(cross_entropy), KERNEL(fold_in), KERNEL(gather),
    KERNEL(identity), KERNEL(matmul), KERNEL(max_pool), KERNEL(max_unpool), KERNEL(random_bits),
    KERNEL(range), KERNEL(rearrange), KERNEL(reduce), KERNEL(relu), KERNEL(relu_gradient),
    KERNEL(reshape), KERNEL(scan), KERNEL(scatter_add), KERNEL(sigmoid), KERNEL(size),
    KERNEL(slice), KERNEL(split), KERNEL(stack), KERNEL(sum_to), KERNEL(ufunc), KERNEL(unslice),
};

/* Returns a ufunc's inner loop for these dtypes. The loop's `run` is null if there is none. */
static Loop loop_of(PyObject *function, int input_type, int output_type) {
    const PyUFuncObject *ufunc = (PyUFuncObject *)function;
    EACH(i, ufunc->ntypes) {
        const char *types = ufunc->types + i * ufunc->nargs;
        bool fits = types[ufunc->nin] == output_type;
        EACH(k, ufunc->nin) fits &= types[k] == input_type;
        if (fits) return (Loop){ufunc->functions[i], ufunc->data ? ufunc->data[i] : NULL};
    }
    return (Loop){NULL};
}

static int read_numbers(PyObject *bytes, void *numbers) {
    const char *content = PyBytes_AsString(bytes);
    if (content) *(Numbers *)numbers = (Numbers){(Size *)content, PyBytes_GET_SIZE(bytes) / 8};
    return content != NULL;
}

static bool read_node(PyObject *description, Node *node) {
    const char *name;
    PyArray_Descr *input, *output;
    PyObject *function, *body;
    if (!PyArg_ParseTuple(description, "sO&O&O&O&O&O&O!O!OOO", &name, read_numbers, &node->inputs,
                          read_numbers, &node->outputs, read_numbers, &node->freed, read_numbers,
                          &node->is_last_use, read_numbers, &node->declared, read_numbers,
                          &node->attrs, &PyArrayDescr_Type, &input, &PyArrayDescr_Type, &output,
                          &function, &body, &node->fallback))
        return false;
    EACH(i, (Size)Py_ARRAY_LENGTH(KERNELS))
        if (!strcmp(name, KERNELS[i].name)) node->kernel = KERNELS[i].kernel;
    node->type = output->type_num, node->itemsize = PyDataType_ELSIZE(output);
    node->body = (Program *)body;
    if (function != Py_None && !(node->loop = loop_of(function, input->type_num, node->type)).run)
        node->kernel = NULL;
    return true;
}

static void destroy(Program *program) {
    release(&program->constants), free(program->nodes);
    Py_XDECREF(program->description);
    Py_TYPE(program)->tp_free(program);
}

static PyObject *create(PyTypeObject *type, PyObject *description, PyObject *keywords) {
    Program *program = (Program *)type->tp_alloc(type, 0);
    PyObject *constants, *nodes;
    if (!program) return NULL;
    program->description = Py_NewRef(description);
    bool is_sound = PyArg_ParseTuple(description, "nO&O&O!O!", &program->slots, read_numbers,
                                     &program->is_donated, read_numbers, &program->results,
                                     &PyList_Type, &constants, &PyTuple_Type, &nodes) &&
                    from_python(constants, false, &program->constants) &&
                    (program->nodes = calloc(PyTuple_GET_SIZE(nodes) + 1, sizeof(Node)));
    program->node_count = is_sound ? PyTuple_GET_SIZE(nodes) : 0;
    for (Size n = 0; is_sound && n < program->node_count; n++)
        is_sound = read_node(PyTuple_GET_ITEM(nodes, n), &program->nodes[n]);
    if (is_sound) return (PyObject *)program;
    Py_DECREF(program);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "beamfed.backends.native.machine.Program",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_call = (ternaryfunc)call,
};

static PyObject *allow_avx512(PyObject *module, PyObject *is_allowed) {
    uses_avx512 = is_allowed == Py_True && __builtin_cpu_supports("avx512f");
    return PyBool_FromLong(uses_avx512);
}

static PyMethodDef FUNCTIONS[] = {{"allow_avx512", allow_avx512, METH_O}, {NULL}};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "machine", NULL, -1, FUNCTIONS};

PyMODINIT_FUNC PyInit_machine(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return PyErr_Format(PyExc_ImportError, "this processor has no AVX2");
    import_array();
    uses_avx512 = __builtin_cpu_supports("avx512f");
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *exp = numpy ? PyObject_GetAttrString(numpy, "exp") : NULL;
    if (exp) exp_of_floats = loop_of(exp, NPY_FLOAT32, NPY_FLOAT32);
    Py_XDECREF(exp);
    Py_XDECREF(numpy);
    if (!exp_of_floats.run) return PyErr_Format(PyExc_ImportError, "this NumPy has no inner loops");
    PyObject *module = PyModule_Create(&MODULE);
    if (module && (PyModule_AddType(module, &ProgramType) < 0 ||
                   PyModule_AddIntMacro(module, VERSION) < 0))
        Py_CLEAR(module);
    return module;
}
