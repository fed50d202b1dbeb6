"""Opens an engine, here or on another machine. The imports are late, since each place needs only its own."""

from llmctl.core.reporter import SILENT, Reporter
from llmctl.engine.base import Engine
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent


def open_engine(settings: Settings, reporter: Reporter = SILENT, *, serving: bool = False) -> Engine:
    """Opens the engine that the settings ask for. Close it, or use it in a `with` block.

    A remote engine reports a refusal in the request's stream. With `serving`, its `submit` raises the refusal
    instead, since a server must choose a status before it sends anything.
    """
    settings = with_intent(settings)  # Plain Settings become LoadSettings.
    if serving:
        settings = with_intent(settings, serving=True)
    if settings.ray:
        from llmctl.remote.cluster.driver import open_ray

        return open_ray(settings, reporter, serving)
    if settings.url:
        from llmctl.remote.url import UrlEngine

        return UrlEngine(settings, reporter)
    if settings.ssh:
        from llmctl.remote.ssh import SshConnection

        return SshConnection(settings, reporter).open_engine(settings)
    from llmctl import loader
    from llmctl.planning.planner import make_plan

    return loader.load(make_plan(settings, reporter), reporter)
