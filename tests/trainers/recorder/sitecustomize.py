"""Python imports this into a trainer's process, which then notes every row of ids that its model is fed."""

import json
import os

import torch


def note_rows(module, inputs):
    if isinstance(module, torch.nn.Embedding) and inputs[0].dim() == 2:
        with open(os.environ["ENCODED_ROWS"], "a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in inputs[0].tolist())


torch.nn.modules.module.register_module_forward_pre_hook(note_rows)
