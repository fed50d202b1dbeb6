"""The self-check's child on a CPU, with a stand-in for graphs and a fault.

python -m support.faulty_child FAULT WHERE FOLDER BACKEND
WHERE names the backends in which the fault strikes, or is "set-up".
"""

import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch

from llmctl.planning.selfcheck import child, reference
from llmctl.runners.fast.gpu import operations, stacks
from llmctl.runners.hf import passes
from support.gpu import TapeRecorder


def fail(fault, result=None):
    if fault == "crash":  # As bitsandbytes does from C.
        print("Error no kernel image is available", file=sys.stderr, flush=True)
        os._exit(1)
    if fault == "hang":
        time.sleep(600)
    if fault == "full":
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if fault == "raise":
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    if fault == "sync":
        result.sum().item()
    return result * torch.nan if fault == "nan" else result.flip(-1) if fault == "wrong" else result


def injected(fault, backend):
    """Patches that put a fault into a backend's real arithmetic."""
    attend, add, split = operations.Decode._attend, passes._add_terms, operations.attend_split
    if fault == "unmasked":  # Only where a long sequence's keys are split.
        return mock.patch.object(
            operations, "attend_split", lambda q, seen, hidden, scale: split(q, seen, hidden & False, scale)
        )
    if fault == "unmoved":  # The adapters' places change, and their weights stay.
        return mock.patch.object(
            stacks.Stacks, "bring_forward", lambda self, keys: self._order.reverse() or self._choices.clear()
        )
    if backend == "transformers":
        return mock.patch.object(passes, "_add_terms", lambda *given: fail(fault, add(*given)))
    return mock.patch.object(operations.Decode, "_attend", lambda *given: fail(fault, attend(*given)))


def check_backend(backend, *others, real=child.check_backend):
    with ExitStack() as patches:
        if backend in where.split("+"):
            patches.enter_context(injected(fault, backend))
        return real(backend, *others)


if __name__ == "__main__":
    fault, where = sys.argv.pop(1), sys.argv.pop(1)
    if where == "set-up":
        reference.write = lambda *_: fail(fault)
    child.GpuRunner, child.check_backend = partial(child.GpuRunner, recorder=TapeRecorder), check_backend
    child.main()
