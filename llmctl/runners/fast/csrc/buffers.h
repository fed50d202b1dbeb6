/* Borrowing Python's buffers, with their sizes checked. */

/* No product of three sizes this small overflows. */
#define MAX_SIZE ((Py_ssize_t)1 << 21)

/* Buffers borrowed from Python, and the C structure that points into them. The first fault sets the exception and
   `failed`, and later calls do nothing, so that a function checks once. */
typedef struct held {
    union {
        matrix matrix;
        lora lora;
        linear_args linear;
        attention_args attention; /* A call, or the part of one that a layer or a step's sequences give. */
        delta_net_args delta_net; /* Likewise, with segments in place of sequences. */
        short_convolution_args short_convolution;
        rows_args rows;
        four_bit_args four_bit;
        coarsen_args coarsen;
        narrow_args narrow;
        block_masses_args block_masses;
        pack_shorts_args pack_shorts;
        patch_attention_args patch_attention;
    };
    size_t tokens, bytes; /* For sequences and segments: the step's tokens, and the size of a page or a state. */
    int (*run)(const kernels *k, pool *p, const struct held *call);
    PyObject *call; /* The tuple of a call that outlives `run`. It keeps the call's matrix and LoRAs alive. */
    void *owned;
    int failed;
    size_t count;
    Py_buffer views[];
} held;

/* Returns an empty `held` with room for so many buffers, or NULL with MemoryError set. */
static held *hold(size_t buffers) {
    held *h = calloc(1, sizeof *h + buffers * sizeof(Py_buffer));
    return h ? h : (held *)PyErr_NoMemory();
}

static void release(held *h) {
    while (h->count) PyBuffer_Release(&h->views[--h->count]);
    Py_XDECREF(h->call);
    free(h->owned);
    free(h);
}

/* Raises ValueError(fault) if the condition is false, unless an exception is already set. Returns whether every check
   so far has passed. */
static int require(held *h, int condition, const char *fault) {
    if (!condition && !h->failed && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, fault);
    h->failed |= !condition;
    return !h->failed;
}

static int is_size(Py_ssize_t n) { return n > 0 && n < MAX_SIZE; }

enum { READ = PyBUF_C_CONTIGUOUS, WRITE = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE };

/* Returns an object's memory, which `h` keeps alive. It must be exactly `bytes` long and aligned to 4, or else this
   fails `h` and returns NULL. */
static void *borrow(held *h, PyObject *object, int access, size_t bytes, const char *fault) {
    Py_buffer *view = &h->views[h->count];
    if (h->failed || !require(h, PyObject_GetBuffer(object, view, access) == 0, fault)) return NULL;
    h->count++;
    return require(h, (size_t)view->len == bytes && (uintptr_t)view->buf % 4 == 0, fault) ? view->buf : NULL;
}

static const float *borrow_floats_or_none(held *h, PyObject *object, size_t count, const char *fault) {
    return object == Py_None ? NULL : borrow(h, object, READ, count * sizeof(float), fault);
}

/* Allocates memory that is freed with `h`. It may be called only once for each `h`. */
static void *own(held *h, size_t bytes) {
    h->owned = malloc(bytes + 1);
    require(h, h->owned != NULL, "out of memory");
    return h->owned;
}

/* Returns what a capsule of this name holds. For any other object, it fails `h` and returns NULL. */
static const held *unwrap(held *h, PyObject *capsule, const char *name) {
    const held *inside = h->failed ? NULL : PyCapsule_GetPointer(capsule, name);
    return require(h, inside != NULL, name) ? inside : NULL;
}

static void release_capsule(PyObject *capsule) { release(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))); }

/* Returns a capsule that owns `h`. If `h` has failed, it releases `h` and returns NULL. */
static PyObject *wrap(held *h, const char *name) {
    PyObject *capsule = h->failed ? NULL : PyCapsule_New(h, name, release_capsule);
    if (!capsule) release(h);
    return capsule;
}
