"""Installed packages that cannot be imported, such as the torchvision that Colab has once torch is upgraded."""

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
    """Installs a torchvision for an earlier torch in the folder `site`, and returns that folder."""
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


def broken_package(site, name):
    """Installs version 1.2 of a package whose compiled library does not load, and returns the folder `site`."""
    record = site / f"{name}-1.2.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n", encoding="utf-8")
    (record / "top_level.txt").write_text(name, encoding="utf-8")
    (site / f"{name}.py").write_text("raise OSError('undefined symbol: _ZN3c10')", encoding="utf-8")
    return site


def assert_names_torchvision(text):
    """The text must give the package, its error, both versions of torch, and the command."""
    text = " ".join(text.split())
    command = f"pip install --upgrade torchvision torch=={metadata.version('torch')}"
    for part in ("torchvision 0.24.0+cu126", "torchvision::nms", "torch 2.9.0", command):
        assert part in text
    assert "Traceback" not in text and "Bloom" not in text
