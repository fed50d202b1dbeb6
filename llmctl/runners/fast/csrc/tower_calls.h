/* Checks Python's arguments for the operations that only vision towers use. */

static int run_pack_shorts(const kernels *k, pool *p, const held *call) { return k->pack_shorts(p, &call->pack_shorts); }

static void read_pack_shorts(held *h, PyObject *call) {
    pack_shorts_args *a = &h->pack_shorts;
    Py_ssize_t rows = 0, columns = 0;
    PyObject *name, *weights = NULL, *tiles = NULL, *row_scales = NULL, *squares = NULL;
    int type = 0, parsed = PyArg_ParseTuple(call, "OnniOOOO", &name, &rows, &columns, &type, &weights, &tiles, &row_scales, &squares);
    if (!require(h, parsed && is_size(rows) && is_size(columns) && type >= F32 && type <= BF16, "bad type or shape")) return;
    h->run = run_pack_shorts;
    a->rows = (size_t)rows, a->columns = (size_t)columns, a->type = (format)type;
    size_t tile_count = whole(a->rows, TILE);
    a->weights = borrow(h, weights, READ, a->rows * a->columns * float_bytes(a->type), "weights do not fit the shape");
    a->tiles = borrow(h, tiles, WRITE, tile_count * tile_bytes(INT16, a->columns), "tiles do not fit the shape");
    a->row_scales = borrow(h, row_scales, WRITE, tile_count * TILE * sizeof(float), "row_scales do not fit the shape");
    a->squares = borrow(h, squares, WRITE, tile_count * TILE * sizeof(float), "squares do not fit the shape");
}

/* Reads the arguments that `pack_keys` and `patch_attention` share, and returns the bytes of one patch's row. */
static size_t read_patches(held *h, int parsed, Py_ssize_t heads, Py_ssize_t size, Py_ssize_t patches, PyObject *packed, int access) {
    patch_attention_args *a = &h->patch_attention;
    int are_sizes = parsed && is_size(heads) && is_size(size) && is_size(patches);
    if (!require(h, are_sizes && is_size(heads * size) && size % 2 == 0, "bad shape")) return 0;
    a->heads = (size_t)heads, a->head_size = (size_t)size, a->patches = (size_t)patches;
    size_t bytes = a->heads * whole(a->patches, KEY_BLOCK) * key_block_bytes(a->head_size);
    a->packed = borrow(h, packed, access, bytes, "packed does not fit the shape");
    return a->heads * a->head_size * sizeof(float);
}

static int run_pack_keys(const kernels *k, pool *p, const held *call) { return k->pack_keys(p, &call->patch_attention); }

static void read_pack_keys(held *h, PyObject *call) {
    patch_attention_args *a = &h->patch_attention;
    Py_ssize_t heads = 0, size = 0, patches = 0;
    PyObject *name, *packed = NULL, *keys = NULL, *values = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnnOOO", &name, &heads, &size, &patches, &packed, &keys, &values);
    size_t row_bytes = read_patches(h, parsed, heads, size, patches, packed, WRITE);
    h->run = run_pack_keys;
    a->keys = borrow(h, keys, READ, a->patches * row_bytes, "keys do not fit the shape");
    a->values = borrow(h, values, READ, a->patches * row_bytes, "values do not fit the shape");
}

static int run_patch_attention(const kernels *k, pool *p, const held *call) { return k->patch_attention(p, &call->patch_attention); }

static void read_patch_attention(held *h, PyObject *call) {
    patch_attention_args *a = &h->patch_attention;
    Py_ssize_t heads = 0, size = 0, patches = 0, query_count = 0;
    PyObject *name, *packed = NULL, *queries = NULL, *out = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnnOnOfO", &name, &heads, &size, &patches, &packed, &query_count, &queries, &a->scale, &out);
    size_t row_bytes = read_patches(h, parsed && is_size(query_count), heads, size, patches, packed, READ);
    h->run = run_patch_attention;
    a->query_count = (size_t)query_count;
    a->queries = borrow(h, queries, READ, a->query_count * row_bytes, "queries do not fit the shape");
    a->out = borrow(h, out, WRITE, a->query_count * row_bytes, "out does not fit the shape");
}

static void read_norm(held *h, PyObject *call) {
    rows_args *a = &h->rows;
    Py_ssize_t rows = 0, width = 0;
    PyObject *name, *out = NULL, *x = NULL, *weight = NULL, *bias = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnOOOOf", &name, &rows, &width, &out, &x, &weight, &bias, &a->eps);
    a->operation = NORM;
    a->x = borrow(h, x, READ, read_rows(h, parsed, rows, width, out), "x does not fit the shape");
    a->weight = borrow(h, weight, READ, a->width * sizeof(float), "weight does not fit the shape");
    a->bias = borrow_floats_or_none(h, bias, a->width, "bias does not fit the shape");
}

static void read_activate(held *h, PyObject *call) {
    Py_ssize_t rows = 0, width = 0;
    PyObject *name, *out = NULL;
    int kind = 0, parsed = PyArg_ParseTuple(call, "OnnOi", &name, &rows, &width, &out, &kind);
    read_rows(h, parsed, rows, width, out);
    require(h, kind >= SILU && kind <= EXACT_GELU, "bad activation");
    h->rows.operation = ACTIVATE, h->rows.gated = (activation)kind;
}

static void read_rotate(held *h, PyObject *call) {
    rows_args *a = &h->rows;
    Py_ssize_t rows = 0, width = 0, sections = 0, half = 0;
    PyObject *name, *out = NULL, *rope = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnOOnn", &name, &rows, &width, &out, &rope, &sections, &half);
    read_rows(h, parsed, rows, width, out);
    if (!require(h, is_size(sections) && is_size(half) && width % (sections * 2 * half) == 0, "the sections do not fit a row")) return;
    a->operation = ROTATE, a->half = (size_t)half, a->x_stride = (size_t)(sections * 2 * half);
    a->x = borrow(h, rope, READ, a->rows * a->x_stride * sizeof(float), "rope does not fit the shape");
}
