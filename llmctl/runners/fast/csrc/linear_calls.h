/* Checks Python's arguments for the linear operation (matrices, LoRAs and calls), and for `narrow`. */

static void read_matrix(held *h, matrix *m, int type, Py_ssize_t rows, Py_ssize_t columns, PyObject *data, PyObject *row_scales) {
    require(h, type >= F32 && type <= INT16 && is_size(rows) && is_size(columns), "bad type or shape");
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
    if (has_blocks(m->type))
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
    if (given && own(h, tiles * sizeof *given)) {
        u->starts = memcpy(h->owned, given, tiles * sizeof *given);
        for (size_t i = 0; i < tiles; i++) require(h, (int64_t)u->starts[i] + rank <= down_rows, "a start lies past down");
    }
    return wrap(h, "lora");
}

static void read_spans(held *h, linear_args *a, PyObject *spans) {
    a->span_count = (size_t)PyTuple_Size(spans);
    span *list = own(h, a->span_count * sizeof *list);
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

static int run_linear(const kernels *k, pool *p, const held *call) { return k->linear(p, &call->linear); }

static void read_linear(held *h, PyObject *call) {
    linear_args *a = &h->linear;
    Py_ssize_t tokens;
    PyObject *name, *capsule, *spans, *x, *out, *norm;
    int gated, parsed = PyArg_ParseTuple(call, "OOO!nOOOfip", &name, &capsule, &PyTuple_Type, &spans, &tokens, &x, &out, &norm,
                                         &a->eps, &gated, &a->accumulate);
    if (!require(h, parsed && is_size(tokens) && gated >= UNGATED && gated <= GELU, "bad token count or activation")) return;
    const held *weights = unwrap(h, capsule, "matrix");
    if (!weights) return;
    h->run = run_linear;
    a->weights = &weights->matrix;
    a->gated = (activation)gated;
    a->tokens = (size_t)tokens;
    size_t rows = a->weights->rows, columns = a->weights->columns;
    a->x = borrow(h, x, READ, a->tokens * columns * (a->gated ? 2 : 1) * sizeof(float), "x does not fit the matrix");
    a->out = borrow(h, out, WRITE, a->tokens * rows * sizeof(float), "out does not fit the matrix");
    a->norm = borrow_floats_or_none(h, norm, columns, "norm does not fit the matrix");
    read_spans(h, a, spans);
}

static int run_narrow(const kernels *k, pool *p, const held *call) { return k->narrow(p, &call->narrow); }

static void read_narrow(held *h, PyObject *call) {
    narrow_args *a = &h->narrow;
    Py_ssize_t rows = 0, columns = 0;
    PyObject *name, *values = NULL, *tiles = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnOfO", &name, &rows, &columns, &values, &a->scale, &tiles);
    require(h, parsed && is_size(rows) && is_size(columns), "bad shape");
    h->run = run_narrow;
    a->rows = (size_t)rows, a->columns = (size_t)columns;
    a->values = borrow(h, values, READ, a->rows * a->columns * sizeof(float), "values do not fit the shape");
    a->tiles = borrow(h, tiles, WRITE, whole(a->rows, TILE) * tile_bytes(F16, a->columns), "tiles do not fit the shape");
}
