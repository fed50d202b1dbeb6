"""Runs the fast runner's CUDA path on torch's fake tensors, which have a shape, a type and a device, and no values.

    python -m support.fake_card BASE ADAPTER [BASE ADAPTER ...]

It prints a line of JSON for each model and 16-bit type. It is a process of its own, since it changes torch for good.
"""

import ctypes
import json
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from bitsandbytes import functional
from torch._subclasses import fake_tensor

from llmctl.core.request import Sampling
from llmctl.prompts.processor import PlacedImage
from llmctl.runners import device_sampler, memory
from llmctl.runners.base import Draw, ImageRun, Work
from llmctl.runners.device import DTYPES as DEVICE_DTYPES
from llmctl.runners.fast.gpu import runner as gpu
from llmctl.runners.fast.gpu.adapters import GpuAdapters
from support.gpu import gpu_config
from support.hf import plain_adapter

DTYPES = ("bf16", "fp16")
_LONG_PROMPT = 520  # Past the width up to which a decode step's attention is one call of SDPA.
_SAMPLING = Sampling(temperature=0.7, top_p=0.9, top_k=20, min_p=0.01, repetition_penalty=1.1, presence_penalty=0.1)


def give_cuda_a_device_guard():
    """A torch without CUDA has no guard for it, and cannot even index a fake tensor. The CPU's does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cpu, cuda = 0, 1
    guards[cuda] = guards[cpu]


def stand_in_for_the_driver():
    for owner, name, stand_in in [
        (fake_tensor, "CONSTANT_NUMEL_LIMIT", -1),  # Or a tensor of one number would really be sent to a card.
        (gpu, "open_cards", lambda indices: None),
        (torch.cuda, "device", lambda device: nullcontext()),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (memory, "usable_bytes", lambda device: 1 << 30),
        (device_sampler, "lacks_bf16", lambda device: False),
        (GpuAdapters, "_upload_finite", lambda self, array: self._weights.upload(np.ascontiguousarray(array))),
    ]:
        mock.patch.object(owner, name, stand_in).start()


def sampled(seq, tokens, adapter):
    draw = Draw(_SAMPLING, np.random.default_rng(0), [3, 4, 5], 1)
    return Work(seq, [5] * tokens, adapter, draw, top=3)


def with_image(work, runner, dtype):
    """Returns the work with an image of 2 x 3 tokens at position 1, and with their features if it is a prompt."""
    work.images = [PlacedImage(key="image", span=range(1, 7), token=5, grid=(1, 4, 6), inputs=dict)]
    if len(work.tokens) > 1:
        width = runner.model.weights.architecture.hidden_size
        features = torch.zeros(6, width, dtype=DEVICE_DTYPES[dtype], device="cuda:0")
        work.image_runs = [ImageRun(1, features, (features, features))]
    return work


def run_passes(base, adapter, dtype):
    """Loads a model in NF4 with its adapter, runs each kind of pass, and returns where and how their logits lie."""
    config = gpu_config(base, "cuda:0", context=1024, graphs=False, quant="nf4", dtype=dtype)
    runner = gpu.GpuRunner(config)
    runner.add_adapter("lora", plain_adapter(adapter))
    model = runner.model
    scored = Work(2, [5] * 6, "lora", targets=[5] * 6, top=3, snapshots=(4,))
    passes = [
        (model.prefill, [sampled(0, _LONG_PROMPT, "lora"), sampled(1, 9, None), scored]),
        (model.decode, [sampled(0, 1, "lora"), sampled(1, 1, None), sampled(2, 1, "lora")]),
        (model.decode, [sampled(1, 1, None), sampled(2, 1, "lora")]),
        (model.decode, [sampled(0, 1, "lora")]),
        (model.prefill, [sampled(3, 4, None), with_image(sampled(4, 9, "lora"), runner, dtype)]),
        (model.decode, [sampled(3, 1, None), with_image(sampled(4, 1, "lora"), runner, dtype)]),
    ]
    results = []
    for run_pass, works in passes:
        with torch.inference_mode():
            logits = run_pass(works)
            device_sampler.DeviceSampler().add(works, logits)
            last = logits([(i, len(work.tokens) - 1) for i, work in enumerate(works)])
        results.append([str(last.device), *last.shape])
    return results


def main(folders):
    give_cuda_a_device_guard()
    stand_in_for_the_driver()
    scale_levels = functional.create_dynamic_map()  # Made beforehand, since that reads values.
    for base, adapter in zip(folders[::2], folders[1::2], strict=True):
        for dtype in DTYPES:
            try:
                with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
                    functional.name2qmap["dynamic"] = mode.from_tensor(scale_levels)
                    result = run_passes(base, adapter, dtype)
            except Exception:
                result = traceback.format_exc()
            print(json.dumps({"base": str(base), "dtype": dtype, "logits": result}), flush=True)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
