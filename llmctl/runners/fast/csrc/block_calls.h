/* Checks Python's arguments for attention, the recurrent blocks and the row operations. A `new_` function returns a capsule
   for later calls to use. A `read_` function parses one call of `_kernels.run`. */

static PyObject *new_attention(PyObject *module, PyObject *args) {
    Py_ssize_t heads, kv_heads, size, rope_size, projected;
    int gated, normalises_values;
    PyObject *q_norm, *k_norm;
    float eps, score_cap = 0;
    held *h;
    if (!PyArg_ParseTuple(args, "nnnnnppOOf|f", &heads, &kv_heads, &size, &rope_size, &projected, &gated, &normalises_values, &q_norm,
                          &k_norm, &eps, &score_cap) ||
        !(h = hold(2)))
        return NULL;
    require(h, is_size(heads) && is_size(kv_heads) && is_size(size) && is_size(heads * size) && heads % kv_heads == 0 &&
                   rope_size > 0 && rope_size <= size && rope_size % 2 == 0 && projected >= 1 && projected <= 3,
            "bad shape");
    h->attention = (attention_args){.heads = (size_t)heads, .kv_heads = (size_t)kv_heads, .head_size = (size_t)size,
                                    .rope_size = (size_t)rope_size, .projected = (size_t)projected, .gated = gated,
                                    .normalises_values = normalises_values, .eps = eps, .score_cap = score_cap};
    h->attention.q_norm = borrow_floats_or_none(h, q_norm, (size_t)size, "q_norm does not fit a head");
    h->attention.k_norm = borrow_floats_or_none(h, k_norm, (size_t)size, "k_norm does not fit a head");
    return wrap(h, "attention");
}

static PyObject *new_sequences(PyObject *module, PyObject *args) {
    int type;
    Py_ssize_t page_bytes, window;
    PyObject *extents, *pages;
    if (!PyArg_ParseTuple(args, "innO!O!", &type, &page_bytes, &window, &PyTuple_Type, &extents, &PyTuple_Type, &pages)) return NULL;
    size_t count = (size_t)PyTuple_Size(extents), page_count = (size_t)PyTuple_Size(pages), used = 0;
    held *h = hold(page_count);
    if (!h) return NULL;
    sequence *sequences = own(h, count * sizeof(sequence) + page_count * sizeof(void *));
    if (!require(h, (type == F32 || type == F16) && count && window >= 0, "bad type or window")) return wrap(h, "sequences");
    uint8_t **table = (uint8_t **)(sequences + count);
    h->bytes = (size_t)page_bytes;
    for (size_t i = 0; i < page_count; i++)
        table[i] = borrow(h, PyTuple_GetItem(pages, (Py_ssize_t)i), WRITE, h->bytes, "a page has the wrong size");
    for (size_t i = 0; i < count && !h->failed; i++) {
        Py_ssize_t position = 0, tokens = 0;
        int sees_ahead = 0;
        int parsed = PyArg_ParseTuple(PyTuple_GetItem(extents, (Py_ssize_t)i), "nn|p", &position, &tokens, &sees_ahead);
        if (!require(h, parsed && position >= 0 && position < MAX_SIZE && is_size(tokens), "bad extent")) break;
        sequences[i] = (sequence){table + used, (size_t)position, (size_t)tokens, sees_ahead};
        used += whole((size_t)(position + tokens), PAGE) - window_start((size_t)window, (size_t)position) / PAGE;
        h->tokens += (size_t)tokens;
        require(h, used <= page_count && is_size((Py_ssize_t)h->tokens), "too few pages, or too many tokens");
    }
    h->attention = (attention_args){sequences, count, (size_t)window, (format)type};
    return wrap(h, "sequences");
}

static int run_attention(const kernels *k, pool *p, const held *call) { return k->attention(p, &call->attention); }

static void read_attention(held *h, PyObject *call) {
    attention_args *a = &h->attention;
    Py_ssize_t offset;
    PyObject *name, *first, *second, *rope, *scales, *qkv, *out;
    if (!require(h, PyArg_ParseTuple(call, "OOOnOOOO", &name, &first, &second, &offset, &rope, &scales, &qkv, &out), "bad call")) return;
    const held *layer = unwrap(h, first, "attention"), *step = unwrap(h, second, "sequences");
    if (h->failed) return;
    h->run = run_attention;
    *a = layer->attention;
    a->sequences = step->attention.sequences, a->sequence_count = step->attention.sequence_count;
    a->window = step->attention.window, a->type = step->attention.type, a->offset = (size_t)offset;
    require(h, offset >= 0 && offset % 4 == 0 && a->offset + a->kv_heads * 2 * head_bytes(a->type, a->head_size) <= step->bytes,
            "the layer does not fit in a page");
    size_t column = step->tokens * sizeof(float);
    a->rope = borrow(h, rope, READ, a->rope_size * column, "rope does not fit the tokens");
    a->scales = borrow(h, scales, READ, column, "scales do not fit the tokens");
    a->qkv = borrow(h, qkv, WRITE, qkv_width(a) * column, "qkv does not fit the tokens");
    a->out = borrow(h, out, WRITE, a->heads * a->head_size * column, "out does not fit the tokens");
}

static PyObject *new_delta_net(PyObject *module, PyObject *args) {
    Py_ssize_t offset, key_heads, value_heads, key_size, value_size, taps;
    PyObject *convolution, *decay, *decay_bias, *norm;
    float eps;
    held *h;
    if (!PyArg_ParseTuple(args, "nnnnnnOOOOf", &offset, &key_heads, &value_heads, &key_size, &value_size, &taps, &convolution, &decay,
                          &decay_bias, &norm, &eps) ||
        !(h = hold(4)))
        return NULL;
    require(h, offset >= 0 && is_size(key_heads) && is_size(value_heads) && is_size(key_size) && is_size(value_size) && is_size(taps) &&
                   is_size(key_heads * key_size) && is_size(value_heads * value_size) && value_heads % key_heads == 0 && key_size % 2 == 0,
            "bad shape");
    delta_net_args *a = &h->delta_net;
    *a = (delta_net_args){NULL, 0, (size_t)offset, (size_t)key_heads, (size_t)value_heads, (size_t)key_size, (size_t)value_size,
                          (size_t)taps, .eps = eps};
    a->convolution = borrow(h, convolution, READ, a->taps * delta_channels(a) * sizeof(float), "convolution does not fit the shape");
    a->decay = borrow(h, decay, READ, a->value_heads * sizeof(float), "decay does not fit the heads");
    a->decay_bias = borrow(h, decay_bias, READ, a->value_heads * sizeof(float), "decay_bias does not fit the heads");
    a->norm = borrow(h, norm, READ, a->value_size * sizeof(float), "norm does not fit a head");
    return wrap(h, "delta_net");
}

static PyObject *new_segments(PyObject *module, PyObject *args) {
    Py_ssize_t state_bytes, rows;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "nnO!", &state_bytes, &rows, &PyTuple_Type, &given)) return NULL;
    size_t count = (size_t)PyTuple_Size(given);
    held *h = hold(2 * count);
    if (!h) return NULL;
    segment *list = own(h, count * sizeof *list);
    require(h, count && is_size(rows), "no segments, or a bad token count");
    h->bytes = (size_t)state_bytes, h->tokens = (size_t)rows;
    for (size_t i = 0; i < count && !h->failed; i++) {
        Py_ssize_t first = 0, tokens = 0;
        PyObject *from, *to;
        int parsed = PyArg_ParseTuple(PyTuple_GetItem(given, (Py_ssize_t)i), "nnOO", &first, &tokens, &from, &to);
        if (!require(h, parsed && first >= 0 && is_size(tokens) && first <= rows - tokens, "a segment lies outside the tokens")) break;
        list[i] = (segment){(size_t)first, (size_t)tokens, borrow(h, from, READ, h->bytes, "a state has the wrong size")};
        list[i].to = borrow(h, to, WRITE, h->bytes, "a state has the wrong size");
    }
    h->delta_net = (delta_net_args){list, count};
    return wrap(h, "segments");
}

static int run_delta_net(const kernels *k, pool *p, const held *call) { return k->delta_net(p, &call->delta_net); }

static void read_delta_net(held *h, PyObject *call) {
    delta_net_args *a = &h->delta_net;
    PyObject *name, *first, *second, *qkvz, *gates, *out;
    if (!require(h, PyArg_ParseTuple(call, "OOOOOO", &name, &first, &second, &qkvz, &gates, &out), "bad call")) return;
    const held *layer = unwrap(h, first, "delta_net"), *step = unwrap(h, second, "segments");
    if (h->failed) return;
    h->run = run_delta_net;
    *a = layer->delta_net;
    a->segments = step->delta_net.segments, a->segment_count = step->delta_net.segment_count;
    require(h, a->offset + delta_state(a) <= step->bytes / sizeof(float), "the layer does not fit in a state");
    size_t column = step->tokens * sizeof(float);
    a->qkvz = borrow(h, qkvz, READ, qkvz_width(a) * column, "qkvz does not fit the tokens");
    a->gates = borrow(h, gates, READ, 2 * a->value_heads * column, "gates do not fit the tokens");
    a->out = borrow(h, out, WRITE, a->value_heads * a->value_size * column, "out does not fit the tokens");
}

static int run_short_convolution(const kernels *k, pool *p, const held *call) { return k->short_convolution(p, &call->short_convolution); }

static void read_short_convolution(held *h, PyObject *call) {
    Py_ssize_t offset, taps, channels;
    PyObject *name, *weights, *segments, *bcx, *out;
    if (!require(h, PyArg_ParseTuple(call, "OnnnOOOO", &name, &offset, &taps, &channels, &weights, &segments, &bcx, &out), "bad call")) return;
    require(h, offset >= 0 && is_size(taps) && taps > 1 && is_size(channels), "bad shape");
    const held *step = unwrap(h, segments, "segments");
    if (h->failed) return;
    h->run = run_short_convolution;
    short_convolution_args *a = &h->short_convolution;
    *a = (short_convolution_args){step->delta_net.segments, step->delta_net.segment_count, (size_t)offset, (size_t)taps, (size_t)channels};
    require(h, a->offset + (a->taps - 1) * a->channels <= step->bytes / sizeof(float), "the layer does not fit in a state");
    size_t row = a->channels * sizeof(float);
    a->weights = borrow(h, weights, READ, a->taps * row, "weights do not fit the shape");
    a->bcx = borrow(h, bcx, READ, step->tokens * 3 * row, "bcx does not fit the tokens");
    a->out = borrow(h, out, WRITE, step->tokens * row, "out does not fit the tokens");
}

static int run_rows(const kernels *k, pool *p, const held *call) { return k->each_row(p, &call->rows); }

/* Reads the arguments that all row operations share, and returns the size of `out` in bytes. */
static size_t read_rows(held *h, int parsed, Py_ssize_t rows, Py_ssize_t width, PyObject *out) {
    rows_args *a = &h->rows;
    require(h, parsed && is_size(rows) && is_size(width), "bad shape");
    h->run = run_rows;
    a->rows = (size_t)rows, a->width = a->x_stride = (size_t)width;
    a->out = borrow(h, out, WRITE, a->rows * a->width * sizeof(float), "out does not fit the shape");
    return a->rows * a->width * sizeof(float);
}

static void read_add_norm(held *h, PyObject *call) {
    rows_args *a = &h->rows;
    Py_ssize_t rows = 0, width = 0;
    PyObject *name, *out = NULL, *x = NULL, *weight = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnOOOff", &name, &rows, &width, &out, &x, &weight, &a->eps, &a->scale);
    a->operation = ADD_NORM;
    a->x = borrow(h, x, READ, read_rows(h, parsed, rows, width, out), "x does not fit the shape");
    a->weight = borrow(h, weight, READ, a->width * sizeof(float), "weight does not fit the shape");
}

static void read_gate(held *h, PyObject *call) {
    rows_args *a = &h->rows;
    Py_ssize_t rows = 0, width = 0, runs = 0, index = 0;
    PyObject *name, *out = NULL, *x = NULL;
    int gated = 0, parsed = PyArg_ParseTuple(call, "OnnOOnni", &name, &rows, &width, &out, &x, &runs, &index, &gated);
    size_t bytes = read_rows(h, parsed, rows, width, out);
    if (!require(h, is_size(runs) && index >= 0 && index < runs && (gated == SILU || gated == GELU), "bad index or activation")) return;
    if (!require(h, is_size(runs * width), "bad shape")) return;
    a->operation = GATE, a->gated = (activation)gated, a->x_stride *= (size_t)runs;
    a->x = borrow(h, x, READ, bytes * (size_t)runs, "x does not fit the shape");
    if (a->x) a->x += (size_t)index * a->width;
}

static void read_cap(held *h, PyObject *call) {
    Py_ssize_t rows = 0, width = 0;
    PyObject *name, *out = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnOf", &name, &rows, &width, &out, &h->rows.scale);
    h->rows.operation = CAP;
    read_rows(h, parsed, rows, width, out);
}

static int run_block_masses(const kernels *k, pool *p, const held *call) { return k->block_masses(p, &call->block_masses); }

static void read_block_masses(held *h, PyObject *call) {
    block_masses_args *a = &h->block_masses;
    Py_ssize_t count = 0;
    PyObject *name, *logits = NULL, *masses = NULL;
    int parsed = PyArg_ParseTuple(call, "OnOfffO", &name, &count, &logits, &a->peak, &a->temperature, &a->floor, &masses);
    require(h, parsed && is_size(count), "bad shape");
    h->run = run_block_masses;
    a->count = (size_t)count;
    a->logits = borrow(h, logits, READ, a->count * sizeof(float), "logits do not fit the count");
    a->masses = borrow(h, masses, WRITE, whole(a->count, LOGIT_BLOCK) * sizeof(float), "masses do not fit the count");
}
