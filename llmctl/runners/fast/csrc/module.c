/* The Python boundary. Every buffer's size is checked here, so the kernels trust their arguments.
   _kernels.pyi describes the functions. */
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#include "buffers.h"

#include "block_calls.h"
#include "four_bit_calls.h"
#include "linear_calls.h"
#include "tower_calls.h"

typedef struct {
    pool *pool;
    const kernels *kernels;
    int busy;
} processor;

static void free_processor(PyObject *capsule) {
    processor *cpu = PyCapsule_GetPointer(capsule, "processor");
    pool_free(cpu->pool);
    free(cpu);
}

static PyObject *new_processor(PyObject *module, PyObject *args) {
    const char *name;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "sn", &name, &threads)) return NULL;
    const kernels *const *found = usable_kernels();
    while (*found && strcmp((*found)->name, name)) found++;
    if (!*found || threads < 1 || threads > 4096) return PyErr_Format(PyExc_ValueError, "cannot run %s on %zd threads", name, threads);
    processor *cpu = calloc(1, sizeof *cpu);
    if (!cpu || !(cpu->pool = pool_new((size_t)threads))) return free(cpu), PyErr_NoMemory();
    cpu->kernels = *found;
    return PyCapsule_New(cpu, "processor", free_processor);
}

/* As KERNELS_VERSION in support.py. */
static PyObject *version(PyObject *module, PyObject *unused) { return PyUnicode_FromString("3"); }

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const kernels *const *k = usable_kernels(); names && *k; k++) {
        PyObject *name = PyUnicode_FromString((*k)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static const struct {
    const char *name;
    void (*read)(held *h, PyObject *call); /* Checks a call, borrows its buffers, and sets `run`. */
} operations[] = {
    {"linear", read_linear},     {"attention", read_attention}, {"delta_net", read_delta_net},
    {"add_norm", read_add_norm}, {"gate", read_gate},           {"cap", read_cap},
    {"quantise", read_quantise}, {"tile_codes", read_tile_codes}, {"narrow", read_narrow},
    {"norm", read_norm},         {"activate", read_activate},   {"rotate", read_rotate},
    {"pack_shorts", read_pack_shorts}, {"pack_keys", read_pack_keys}, {"patch_attention", read_patch_attention},
    {"coarsen", read_coarsen}, {"short_convolution", read_short_convolution}, {"block_masses", read_block_masses},
};

/* Returns a checked call that is ready to run, or NULL with an exception set. */
static held *read_call(PyObject *call) {
    PyObject *name = PyTuple_GetItem(call, 0);
    held *h = name ? hold((size_t)PyTuple_Size(call)) : NULL;
    if (!h) return NULL;
    size_t i = 0, count = PyUnicode_Check(name) ? sizeof operations / sizeof *operations : 0;
    while (i < count && PyUnicode_CompareWithASCIIString(name, operations[i].name)) i++;
    if (require(h, i < count, "no such operation")) operations[i].read(h, call);
    return h->failed ? (release(h), NULL) : h;
}

static PyObject *new_checked_call(PyObject *module, PyObject *args) {
    PyObject *call;
    held *h = PyArg_ParseTuple(args, "O!", &PyTuple_Type, &call) ? read_call(call) : NULL;
    if (!h) return NULL;
    h->call = Py_NewRef(call);
    return wrap(h, "call");
}

/* Returns the call that an item of `run` holds, or NULL with an exception set. */
static held *call_in(PyObject *item) { return PyTuple_Check(item) ? read_call(item) : PyCapsule_GetPointer(item, "call"); }

/* Runs the calls in order. Returns 0, with an exception set, if that fails. The GIL is given up once for the whole
   list, so a busy server thread cannot stall it between operations. */
static int run_calls(processor *cpu, held *const *calls, Py_ssize_t count) {
    int had_memory = 1;
    if (cpu->busy) return PyErr_SetString(PyExc_ValueError, "the processor is in use by another thread"), 0;
    cpu->busy = 1;
    PyThreadState *state = PyEval_SaveThread();
    for (Py_ssize_t i = 0; i < count && had_memory; i++) had_memory = calls[i]->run(cpu->kernels, cpu->pool, calls[i]);
    PyEval_RestoreThread(state);
    cpu->busy = 0;
    return had_memory || PyErr_NoMemory();
}

static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsule, *given;
    processor *cpu;
    if (!PyArg_ParseTuple(args, "OO!", &capsule, &PyTuple_Type, &given) || !(cpu = PyCapsule_GetPointer(capsule, "processor")))
        return NULL;
    Py_ssize_t count = PyTuple_Size(given), ready = 0;
    held **calls = malloc((size_t)count * sizeof *calls + 1);
    if (!calls) return PyErr_NoMemory();
    while (ready < count && (calls[ready] = call_in(PyTuple_GetItem(given, ready)))) ready++;
    int succeeded = ready == count && run_calls(cpu, calls, count);
    while (ready--)
        if (!calls[ready]->call) release(calls[ready]);
    free(calls);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"version", version, METH_NOARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"processor", new_processor, METH_VARARGS, NULL},
    {"matrix", new_matrix, METH_VARARGS, NULL},
    {"lora", new_lora, METH_VARARGS, NULL},
    {"attention", new_attention, METH_VARARGS, NULL},
    {"sequences", new_sequences, METH_VARARGS, NULL},
    {"delta_net", new_delta_net, METH_VARARGS, NULL},
    {"segments", new_segments, METH_VARARGS, NULL},
    {"checked", new_checked_call, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
