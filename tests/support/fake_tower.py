"""Runs towers' CUDA path on torch's fake tensors, and prints where and how each one's features lie, as JSON.

    python -m support.fake_tower '{NAME: [BASE, ADAPTER], ...}'

It is a process of its own, since it changes torch for good.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from bitsandbytes import functional
from torch._subclasses import fake_tensor

from llmctl.runners.tower.tower import Tower
from support.fake_card import DTYPES, give_cuda_a_device_guard, stand_in_for_the_driver
from support.hf import plain_adapter, plain_config
from support.towers import inputs_for, placed


def describe_features(base, adapter, inputs, dtype):
    tower = Tower(replace(plain_config(base, quant="nf4", dtype=dtype), device="cuda:0"))
    tower.add_adapter("lora", plain_adapter(adapter))
    encoding = tower.encode(placed(inputs), "lora")
    try:
        while True:
            next(encoding)
    except StopIteration as finished:
        embeddings = finished.value.embeddings
        return [str(embeddings.device), str(embeddings.dtype), list(embeddings.shape)]


def main(folders):
    inputs = {
        name: {key: value.numpy() for key, value in inputs_for(name).items() if hasattr(value, "numpy")}
        for name in folders
    }
    give_cuda_a_device_guard()
    stand_in_for_the_driver()
    scale_levels = functional.create_dynamic_map()  # Made beforehand, since that reads values.
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        functional.name2qmap["dynamic"] = mode.from_tensor(scale_levels)
        results = {
            name: [describe_features(Path(base), Path(adapter), inputs[name], dtype) for dtype in DTYPES]
            for name, (base, adapter) in folders.items()
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
