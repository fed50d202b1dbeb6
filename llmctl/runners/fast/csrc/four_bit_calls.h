/* Checks Python's arguments for the operations that make 4-bit matrices: `quantise`, `tile_codes` and `coarsen`. */

static int run_four_bit(const kernels *k, pool *p, const held *call) { return k->four_bit(p, &call->four_bit); }

static void read_codes(held *h, int parsed, Py_ssize_t rows, Py_ssize_t columns, PyObject *codes, PyObject *absmax, int access) {
    four_bit_args *a = &h->four_bit;
    require(h, parsed && is_size(rows) && is_size(columns), "bad shape");
    h->run = run_four_bit;
    a->rows = (size_t)rows, a->columns = (size_t)columns;
    a->codes = borrow(h, codes, access, whole(a->rows * a->columns, 2), "codes do not fit the shape");
    a->absmax = borrow(h, absmax, access, whole(a->rows * a->columns, BLOCK) * sizeof(float), "absmax does not fit the shape");
}

static void read_quantise(held *h, PyObject *call) {
    four_bit_args *a = &h->four_bit;
    Py_ssize_t rows = 0, columns = 0;
    PyObject *name, *codes = NULL, *absmax = NULL, *weights = NULL, *bounds = NULL, *pairs = NULL;
    int type = 0, parsed = PyArg_ParseTuple(call, "OnnOOiOOO", &name, &rows, &columns, &codes, &absmax, &type, &weights, &bounds, &pairs);
    read_codes(h, parsed && type >= F32 && type <= BF16, rows, columns, codes, absmax, WRITE);
    a->type = (format)type;
    a->weights = borrow(h, weights, READ, a->rows * a->columns * float_bytes(a->type), "weights do not fit the shape");
    a->bounds = borrow(h, bounds, READ, 15 * sizeof(float), "there must be 15 bounds");
    a->code_pairs = borrow(h, pairs, READ, 256, "there must be 256 pairs");
}

static void read_tile_codes(held *h, PyObject *call) {
    four_bit_args *a = &h->four_bit;
    Py_ssize_t rows = 0, columns = 0;
    PyObject *name, *codes = NULL, *absmax = NULL, *pairs = NULL, *tiles = NULL, *squares = NULL;
    int parsed = PyArg_ParseTuple(call, "OnnOOOOO", &name, &rows, &columns, &codes, &absmax, &pairs, &tiles, &squares);
    read_codes(h, parsed && columns % BLOCK == 0, rows, columns, codes, absmax, READ);
    a->pair_squares = borrow(h, pairs, READ, 256 * sizeof(float), "there must be 256 pairs");
    a->tiles = borrow(h, tiles, WRITE, whole(a->rows, TILE) * tile_bytes(INT4, a->columns), "tiles do not fit the shape");
    a->squares = borrow(h, squares, WRITE, a->rows * sizeof(float), "squares do not fit the shape");
}

static int run_coarsen(const kernels *k, pool *p, const held *call) { return k->coarsen(p, &call->coarsen); }

static void read_coarsen(held *h, PyObject *call) {
    coarsen_args *a = &h->coarsen;
    PyObject *name, *capsule, *codes, *block_scales;
    if (!require(h, PyArg_ParseTuple(call, "OOOO", &name, &capsule, &codes, &block_scales), "bad arguments")) return;
    const held *floats = unwrap(h, capsule, "matrix");
    if (!floats || !require(h, floats->matrix.type <= BF16, "the matrix must hold floats")) return;
    h->run = run_coarsen;
    a->floats = &floats->matrix;
    size_t blocks = whole(a->floats->rows, TILE) * whole(a->floats->columns, BLOCK);
    a->codes = borrow(h, codes, WRITE, blocks * block_bytes(INT4), "codes do not fit the matrix");
    a->block_scales = borrow(h, block_scales, WRITE, blocks * TILE * 2, "block_scales do not fit the matrix");
}
