"""torch's meta device, which holds no data, as a stand-in for a card whose memory is counted."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class MetaCard(TorchDispatchMode):
    """Counts the bytes on the meta device, and refuses to mix its tensors with the CPU's, as CUDA does."""

    def __init__(self):
        super().__init__()
        self.held = 0
        self.peak = 0
        self._sizes = {}  # By the id of a storage.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        assert len(devices) < 2 or func.overloadpacket is torch.ops.aten.copy_, f"{func} mixes {devices}"
        result = func(*args, **kwargs or {})
        for storage in [leaf.untyped_storage() for leaf in tree_leaves(result) if getattr(leaf, "is_meta", False)]:
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self.held)
        return result

    def working_bytes(self, work):
        """Calls `work`, and returns the most bytes that it held beyond those that are held when it ends."""
        self.peak = self.held
        work()
        return self.peak - self.held

    def _release(self, key):
        self.held -= self._sizes.pop(key)
