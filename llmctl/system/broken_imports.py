"""Does without an installed package that cannot be imported, or else names it as the cause of the failure.

transformers imports optional packages such as torchvision if they are installed, and reports their failure as that
of one of its own classes. The usual cause is a package that was built for the torch that was installed before.
"""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from llmctl.core.errors import LlmctlError, Problem, summary
from llmctl.files.folders import command_line

TORCH_INDEX = "https://download.pytorch.org/whl/"
# Packages that transformers or peft import if they find them, and that llmctl can do without.
_OPTIONAL = ("torchvision", "torchaudio", "torchao", "torchcodec", "timm", "flash_attn", "xformers", "deepspeed")
# Of those, the ones that are built for just one version of torch, and that Colab has. transformers always imports them.
_BUILT_FOR_TORCH = ("torchvision", "torchaudio")

hidden_packages: dict[str, Problem] = {}  # Why each package is hidden in this process, for `llmctl doctor`.


def hide_broken_packages() -> None:
    """Makes torchvision and torchaudio look absent if they cannot be imported, so that transformers does without them.

    transformers remembers which packages it has found, so this has no effect once transformers is imported.
    """
    if "transformers" in sys.modules:
        return
    for name in _BUILT_FOR_TORCH:
        if name in sys.modules or not find_spec(name):
            continue
        try:
            import_module(name)
        except Exception as error:
            cause = _explain(error) or LlmctlError(f"{name} cannot be imported: {summary(error)}.")
            message = f"{cause.message} llmctl runs without it, but a trainer in this environment may not."
            hidden_packages[name] = Problem("warning", "broken_package", message, cause.fix)
            sys.modules[name] = None  # type: ignore[assignment]


@contextmanager
def naming_broken_package() -> Iterator[None]:
    """Turns an exception that began in a package's import into an error that names the package and the remedy."""
    try:
        yield
    except LlmctlError:
        raise
    except Exception as error:
        if explained := _explain(error):
            raise explained from error
        raise


def _explain(error: BaseException) -> LlmctlError | None:
    """Returns an error that names the installed package in whose import `error` began, or None if there is none."""
    from importlib import metadata

    while error.__cause__:
        error = error.__cause__
    module = _module_being_imported(error)
    packages = metadata.packages_distributions().get(module) if module else None
    if not packages:
        return None
    package = packages[0]
    torch = metadata.version("torch")
    wanted_torch = _pinned_torch(metadata.requires(package) or [])
    message = f"{package} {metadata.version(package)} cannot be imported: {type(error).__name__}: {summary(error)}."
    if wanted_torch and wanted_torch != torch.partition("+")[0]:
        message += f" It was built for torch {wanted_torch}, and torch {torch} is installed."
        fix = f"Run: {_upgrade_command(package, torch)}"
    elif module in _OPTIONAL:
        message += f" It may have been built for another torch than {torch}, which is installed."
        fix = f"llmctl does not need it. Run: {_pip('uninstall', package)}"
    else:
        fix = f"Install llmctl in a new venv, or run: {_pip('install', '--force-reinstall', package)}"
    return LlmctlError(message, fix, code="broken_torch")


def _module_being_imported(error: BaseException) -> str | None:
    """Returns the top-level name of the innermost library whose module was running its own body at the error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    names = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    # An optional package may fail inside a module of torch that it imports, and torch is then not to blame.
    optional = [name for name in names if name in _OPTIONAL]
    libraries = optional or [name for name in names if name != "llmctl"]
    return libraries[-1] if libraries else None


def _pinned_torch(requirements: list[str]) -> str | None:
    """Returns the one version of torch that a package's requirements allow, as "torch (==2.9.0)" does."""
    pins = (re.match(r"torch\s*\(?==\s*([\d.]*\d)", requirement) for requirement in requirements)
    return next((pin[1] for pin in pins if pin), None)


def _upgrade_command(package: str, torch: str) -> str:
    """Returns the command that installs the release of `package` that suits the installed torch, which it keeps."""
    build = torch.partition("+")[2]  # Such as "cu126". PyPI's own builds have none.
    index = ["--index-url", TORCH_INDEX + build] if re.fullmatch(r"cpu|cu\d+|rocm[\d.]+", build) else []
    return _pip("install", "--upgrade", package, f"torch=={torch}", *index)


def _pip(*arguments: str) -> str:
    return command_line([sys.executable, "-m", "pip", *arguments])
