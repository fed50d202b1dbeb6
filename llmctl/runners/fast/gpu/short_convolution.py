"""The gated short convolution in torch, as models/blocks.py describes it. It works in fp32."""

import torch
from torch import Tensor


def convolve(weights: Tensor, bcx: Tensor, earlier_inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output for `bcx`, [sequences, tokens, width], and the inputs that the next tokens need.

    `weights` is [channels, 1, taps], and `earlier_inputs` is [sequences, taps - 1, channels].
    """
    b, c, x = bcx.float().chunk(3, -1)
    inputs = torch.cat([earlier_inputs, b * x], 1)
    convolved = (inputs.unfold(1, weights.shape[2], 1) * weights[:, 0]).sum(-1)
    return (c * convolved).to(bcx.dtype), inputs[:, bcx.shape[1] :]
