/* Every operation, compiled for one instruction set. The including file defines SET, the set's name, and what
   floats.h, bf16.h, shorts.h and linear.h ask for. */
#include "floats.h"

#include "attention.h"
#include "bf16.h"
#include "coarsen.h"
#include "delta_net.h"
#include "four_bit.h"
#include "shorts.h"

#include "linear.h"
#include "narrow.h"
#include "patch_attention.h"
#include "rows.h"
#include "short_convolution.h"

#include "block_masses.h"

#define TABLE(set) \
    const kernels set##_kernels = {#set,    linear, attention,   delta_net, each_row,       four_bit, \
                                   coarsen, narrow, pack_shorts, pack_keys, patch_attention, short_convolution, \
                                   block_masses}
#define TABLE_OF(set) TABLE(set)
TABLE_OF(SET);
