/* The Python boundary. Every buffer's size is checked here, so the kernels trust their arguments.
   _kernels.pyi describes the functions. */
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* No product of three sizes this small overflows. */
#define MAX_SIZE ((Py_ssize_t)1 << 21)

/* Buffers borrowed from Python, and the C structure that points into them. The first fault sets the exception and
   `failed`, and later calls do nothing, so that a function checks once. */
typedef struct {
    union {
        matrix matrix;
        lora lora;
        linear_args linear;
        attention_args attention; /* A call, or a batch: the part that every layer's call shares. */
    };
    size_t layers, tokens; /* Of a batch. */
    void *owned;
    int failed, is_linear;
    size_t count;
    Py_buffer views[];
} held;

typedef struct {
    pool *pool;
    const kernels *kernels;
    int busy;
} processor;

static held *hold(size_t buffers) {
    held *h = calloc(1, sizeof *h + buffers * sizeof(Py_buffer));
    return h ? h : (held *)PyErr_NoMemory();
}

static void release(held *h) {
    while (h->count) PyBuffer_Release(&h->views[--h->count]);
    free(h->owned);
    free(h);
}

static int require(held *h, int condition, const char *fault) {
    if (!condition && !h->failed && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, fault);
    h->failed |= !condition;
    return !h->failed;
}

static int is_size(Py_ssize_t n) { return n > 0 && n < MAX_SIZE; }

enum { READ = PyBUF_C_CONTIGUOUS, WRITE = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE };

static void *borrow(held *h, PyObject *object, int access, size_t bytes, const char *fault) {
    Py_buffer *view = &h->views[h->count];
    if (h->failed || !require(h, PyObject_GetBuffer(object, view, access) == 0, fault)) return NULL;
    h->count++;
    return require(h, (size_t)view->len == bytes && (uintptr_t)view->buf % 4 == 0, fault) ? view->buf : NULL;
}

static const float *borrow_floats_or_none(held *h, PyObject *object, size_t count, const char *fault) {
    return object == Py_None ? NULL : borrow(h, object, READ, count * sizeof(float), fault);
}

static void release_capsule(PyObject *capsule) { release(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))); }

static PyObject *wrap(held *h, const char *name) {
    PyObject *capsule = h->failed ? NULL : PyCapsule_New(h, name, release_capsule);
    if (!capsule) release(h);
    return capsule;
}

static void read_matrix(held *h, matrix *m, int type, Py_ssize_t rows, Py_ssize_t columns, PyObject *data, PyObject *row_scales) {
    require(h, type >= F32 && type <= INT4 && is_size(rows) && is_size(columns), "bad type or shape");
    *m = (matrix){.type = (format)type, .rows = (size_t)rows, .columns = (size_t)columns};
    size_t tiles = whole(m->rows, TILE);
    m->data = borrow(h, data, READ, tiles * tile_bytes(m->type, m->columns), "data does not fit the shape");
    m->row_scales = borrow(h, row_scales, READ, tiles * TILE * sizeof(float), "row_scales do not fit the shape");
}

static PyObject *new_matrix(PyObject *module, PyObject *args) {
    int type;
    Py_ssize_t rows, columns;
    PyObject *data, *row_scales, *block_scales, *levels, *bias;
    held *h;
    if (!PyArg_ParseTuple(args, "innOOOOO", &type, &rows, &columns, &data, &row_scales, &block_scales, &levels, &bias) ||
        !(h = hold(5)))
        return NULL;
    matrix *m = &h->matrix;
    read_matrix(h, m, type, rows, columns, data, row_scales);
    size_t padded = whole(m->rows, TILE) * TILE;
    m->bias = borrow_floats_or_none(h, bias, padded, "bias does not fit the shape");
    if (type >= INT8)
        m->block_scales = borrow(h, block_scales, READ, padded * whole(m->columns, BLOCK) * 2, "block_scales do not fit the shape");
    const void *table = type == INT4 ? borrow(h, levels, READ, sizeof m->levels, "there must be 16 levels") : NULL;
    if (table) memcpy(m->levels, table, sizeof m->levels);
    return wrap(h, "matrix");
}

static PyObject *new_lora(PyObject *module, PyObject *args) {
    int type;
    Py_ssize_t rows, columns, down_rows, rank;
    PyObject *down, *down_scales, *up, *starts, *magnitude, *bias;
    held *h;
    if (!PyArg_ParseTuple(args, "innnnOOOOOO", &type, &rows, &columns, &down_rows, &rank, &down, &down_scales, &up, &starts,
                          &magnitude, &bias) ||
        !(h = hold(6)))
        return NULL;
    lora *u = &h->lora;
    require(h, type < BF16 && is_size(rows) && is_size(rank), "bad type or shape");
    read_matrix(h, &u->down, type, down_rows, columns, down, down_scales);
    u->rows = (size_t)rows;
    u->rank = (size_t)rank;
    size_t tiles = whole(u->rows, TILE);
    u->up = borrow(h, up, READ, tiles * tile_bytes(u->down.type, u->rank), "up does not fit the shape");
    u->magnitude = borrow_floats_or_none(h, magnitude, tiles * TILE, "magnitude does not fit the shape");
    u->bias = borrow_floats_or_none(h, bias, tiles * TILE, "bias does not fit the shape");
    /* These are offsets, so they are copied: Python could change them after the check. */
    const int32_t *given = borrow(h, starts, READ, tiles * sizeof *given, "starts do not fit the shape");
    if (given && require(h, (h->owned = malloc(tiles * sizeof *given)) != NULL, "out of memory")) {
        u->starts = memcpy(h->owned, given, tiles * sizeof *given);
        for (size_t i = 0; i < tiles; i++) require(h, (int64_t)u->starts[i] + rank <= down_rows, "a start lies past down");
    }
    return wrap(h, "lora");
}

static PyObject *new_batch(PyObject *module, PyObject *args) {
    int type;
    Py_ssize_t layers, heads, kv_heads, head_size;
    PyObject *extents, *pages, *rope;
    if (!PyArg_ParseTuple(args, "innnnO!O!O", &type, &layers, &heads, &kv_heads, &head_size, &PyTuple_Type, &extents,
                          &PyTuple_Type, &pages, &rope))
        return NULL;
    size_t count = (size_t)PyTuple_Size(extents), page_count = (size_t)PyTuple_Size(pages), used = 0;
    held *h = hold(page_count + 1);
    if (!h) return NULL;
    require(h, (type == F32 || type == F16) && count && is_size(layers) && is_size(heads) && is_size(kv_heads) &&
                   is_size(head_size) && is_size(heads * head_size) && heads % kv_heads == 0 && head_size % 2 == 0,
            "bad type or shape");
    if (!require(h, (h->owned = malloc(count * sizeof(sequence) + page_count * sizeof(void *))) != NULL, "out of memory"))
        return wrap(h, "batch");
    sequence *sequences = h->owned;
    uint8_t **table = (uint8_t **)(sequences + count);
    size_t page_bytes = (size_t)(layers * kv_heads) * 2 * head_bytes((format)type, (size_t)head_size);
    for (size_t i = 0; i < page_count; i++)
        table[i] = borrow(h, PyTuple_GetItem(pages, (Py_ssize_t)i), WRITE, page_bytes, "a page has the wrong size");
    for (size_t i = 0; i < count && !h->failed; i++) {
        Py_ssize_t position = 0, tokens = 0;
        int parsed = PyArg_ParseTuple(PyTuple_GetItem(extents, (Py_ssize_t)i), "nn", &position, &tokens);
        if (!require(h, parsed && position >= 0 && position < MAX_SIZE && is_size(tokens), "bad extent")) break;
        sequences[i] = (sequence){table + used, (size_t)position, (size_t)tokens};
        used += whole((size_t)(position + tokens), PAGE);
        h->tokens += (size_t)tokens;
        require(h, used <= page_count && is_size((Py_ssize_t)h->tokens), "too few pages, or too many tokens");
    }
    h->layers = (size_t)layers;
    h->attention = (attention_args){sequences, count, (size_t)heads, (size_t)kv_heads, (size_t)head_size, .type = (format)type};
    h->attention.rope = borrow(h, rope, READ, h->tokens * (size_t)head_size * sizeof(float), "rope does not fit the tokens");
    return wrap(h, "batch");
}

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

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const kernels *const *k = usable_kernels(); names && *k; k++) {
        PyObject *name = PyUnicode_FromString((*k)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static void read_spans(held *h, linear_args *a, PyObject *spans) {
    a->span_count = (size_t)PyTuple_Size(spans);
    span *list = h->owned = malloc(a->span_count * sizeof *list + 1);
    require(h, list != NULL, "out of memory");
    for (size_t i = 0; i < a->span_count && !h->failed; i++) {
        Py_ssize_t begin, end;
        PyObject *capsule;
        int parsed = PyArg_ParseTuple(PyTuple_GetItem(spans, (Py_ssize_t)i), "nnO", &begin, &end, &capsule);
        held *update = parsed ? PyCapsule_GetPointer(capsule, "lora") : NULL;
        if (!require(h, update != NULL, "bad span")) break;
        list[i] = (span){(size_t)begin, (size_t)end, &update->lora};
        require(h, list[i].begin >= (i ? list[i - 1].end : 0) && list[i].begin < list[i].end && list[i].end <= a->tokens,
                "spans must be in order, and within the tokens");
        require(h, update->lora.rows == a->weights->rows && update->lora.down.columns == a->weights->columns,
                "a lora does not fit the matrix");
    }
    a->spans = list;
}

static void read_linear(held *h, PyObject *call) {
    linear_args *a = &h->linear;
    Py_ssize_t tokens;
    PyObject *capsule, *spans, *x, *out, *norm;
    int parsed = PyArg_ParseTuple(call, "OO!nOOOfpp", &capsule, &PyTuple_Type, &spans, &tokens, &x, &out, &norm, &a->eps,
                                  &a->gated, &a->accumulate);
    if (!require(h, parsed && is_size(tokens), "bad token count")) return;
    a->weights = &((held *)PyCapsule_GetPointer(capsule, "matrix"))->matrix;
    a->tokens = (size_t)tokens;
    size_t rows = a->weights->rows, columns = a->weights->columns;
    a->x = borrow(h, x, READ, a->tokens * columns * (a->gated ? 2 : 1) * sizeof(float), "x does not fit the matrix");
    a->out = borrow(h, out, WRITE, a->tokens * rows * sizeof(float), "out does not fit the matrix");
    a->norm = borrow_floats_or_none(h, norm, columns, "norm does not fit the matrix");
    read_spans(h, a, spans);
}

static void read_attention(held *h, PyObject *call) {
    attention_args *a = &h->attention;
    Py_ssize_t layer, window;
    PyObject *capsule, *qkv, *out, *q_norm, *k_norm;
    float eps;
    int parsed = PyArg_ParseTuple(call, "OnnOOOOf", &capsule, &layer, &window, &qkv, &out, &q_norm, &k_norm, &eps);
    const held *batch = parsed ? PyCapsule_GetPointer(capsule, "batch") : NULL;
    if (!require(h, batch != NULL, "bad call")) return;
    *a = batch->attention;
    a->layer = (size_t)layer;
    a->window = (size_t)window;
    a->eps = eps;
    require(h, a->layer < batch->layers && window >= 0 && (q_norm == Py_None) == (k_norm == Py_None), "bad layer, window or norms");
    size_t per_head = batch->tokens * a->head_size * sizeof(float);
    a->qkv = borrow(h, qkv, WRITE, (a->heads + 2 * a->kv_heads) * per_head, "qkv does not fit the batch");
    a->out = borrow(h, out, WRITE, a->heads * per_head, "out does not fit the batch");
    a->q_norm = borrow_floats_or_none(h, q_norm, a->head_size, "q_norm does not fit a head");
    a->k_norm = borrow_floats_or_none(h, k_norm, a->head_size, "k_norm does not fit a head");
}

static held *read_call(PyObject *call) {
    PyObject *first = PyTuple_GetItem(call, 0);
    held *h = first ? hold(4) : NULL;
    if (!h) return NULL;
    h->is_linear = PyCapsule_IsValid(first, "matrix");
    (h->is_linear ? read_linear : read_attention)(h, call);
    return h->failed ? (release(h), NULL) : h;
}

/* The GIL is given up once for the whole list, so a busy server thread cannot stall it between operations. */
static int run_calls(processor *cpu, held *const *calls, Py_ssize_t count) {
    int had_memory = 1;
    if (cpu->busy) return PyErr_SetString(PyExc_ValueError, "the processor is in use by another thread"), 0;
    cpu->busy = 1;
    PyThreadState *state = PyEval_SaveThread();
    for (Py_ssize_t i = 0; i < count && had_memory; i++)
        had_memory = calls[i]->is_linear ? cpu->kernels->linear(cpu->pool, &calls[i]->linear)
                                         : cpu->kernels->attention(cpu->pool, &calls[i]->attention);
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
    while (ready < count && (calls[ready] = read_call(PyTuple_GetItem(given, ready)))) ready++;
    int succeeded = ready == count && run_calls(cpu, calls, count);
    while (ready) release(calls[--ready]);
    free(calls);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"processor", new_processor, METH_VARARGS, NULL},
    {"matrix", new_matrix, METH_VARARGS, NULL},
    {"lora", new_lora, METH_VARARGS, NULL},
    {"batch", new_batch, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
