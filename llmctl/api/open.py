"""Opens an engine, here or on another machine. The imports are late, since each place needs only its own."""

from llmctl.core.reporter import SILENT, Reporter
from llmctl.engine.base import Engine
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent
from llmctl.settings.options import wrong_value


def check_reporter(reporter: object) -> None:
    """Raises UsageError unless `reporter` has the methods of a Reporter."""
    has_methods = all(hasattr(reporter, method) for method in ("note", "warn"))
    if not has_methods or isinstance(reporter, type):
        raise wrong_value("reporter", "an instance of Reporter", f"{reporter!r:.60}")


def open_engine(settings: Settings, reporter: Reporter = SILENT, *, serving: bool = False) -> Engine:
    """Opens the engine that the settings ask for. Close it, or use it in a `with` block.

    A remote engine reports a refusal in the request's stream. With `serving`, its `submit` raises the refusal
    instead, since a server must choose a status before it sends anything.
    """
    if not isinstance(settings, Settings):
        raise wrong_value("settings", 'a Settings, such as Settings(adapters="out/run")', f"{settings!r:.60}")
    check_reporter(reporter)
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
