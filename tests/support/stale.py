"""A torchvision that was built for an earlier torch, as Colab has once torch is upgraded."""

from importlib import metadata

# The real package registers its operators in this way. They are missing, since its compiled library did not load.
_REGISTRATIONS = """
import torch

@torch.library.register_fake("torchvision::nms")
def meta_nms(dets, scores, iou_threshold):
    pass
"""
_METADATA = "Metadata-Version: 2.1\nName: torchvision\nVersion: 0.24.0+cu126\nRequires-Dist: torch (==2.9.0)\n"


def stale_torchvision(site):
    """Installs it in the folder `site`, and returns that folder."""
    files = {
        "torchvision/__init__.py": "from torchvision import _meta_registrations\n",
        "torchvision/_meta_registrations.py": _REGISTRATIONS,
        "torchvision-0.24.0+cu126.dist-info/METADATA": _METADATA,
        "torchvision-0.24.0+cu126.dist-info/top_level.txt": "torchvision\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text, encoding="utf-8")
    return site


def assert_names_torchvision(text):
    """The text must give the package, its error, both versions of torch, and the command."""
    text = " ".join(text.split())
    command = f"pip install --upgrade torchvision torch=={metadata.version('torch')}"
    for part in ("torchvision 0.24.0+cu126", "torchvision::nms", "torch 2.9.0", command):
        assert part in text
    assert "Traceback" not in text and "Bloom" not in text
