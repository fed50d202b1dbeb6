"""What --url, --ssh and --ray add to a local run, all on this machine: python benchmarks/remote.py [ADAPTER]

It needs the dev extra and OpenSSH's server. The engines take turns, so that a drift in the machine's speed hits all.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from llmctl.api.open import open_engine
from llmctl.core.events import Text
from llmctl.core.request import Request, Sampling
from llmctl.engine.base import Engine
from llmctl.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.server import running_server  # noqa: E402
from support.sshd import running_sshd  # noqa: E402

ROUNDS, TOKENS, ROWS, ROW_TOKENS = 3, 48, 16, 24


def request(text: str, tokens: int) -> Request:
    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
    return Request(messages=[{"role": "user", "content": text}], sampling=sampling)


def measure(engine: Engine, turn: int) -> tuple[tuple[float, float, float], list[str]]:
    """Seconds to the first token, tokens/s of one answer after it, and of a batch; and the batch's answers."""
    began = time.perf_counter()
    stream = engine.submit(request(f"{turn}. Why is the sky blue?", TOKENS))
    times = [time.perf_counter() for event in stream if isinstance(event, Text)]
    ended = time.perf_counter()
    streams = [engine.submit(request(f"{turn}.{row}. Describe the sea.", ROW_TOKENS)) for row in range(ROWS)]
    texts = [stream.result().text for stream in streams]
    batch = ROWS * ROW_TOKENS / (time.perf_counter() - ended)
    return (times[0] - began, (TOKENS - 1) / (ended - times[0]), batch), texts


def main() -> None:
    adapter = str(Path(sys.argv[1] if sys.argv[1:] else ROOT / "examples" / "adapter").resolve())
    local = Settings(adapters=(adapter,))
    open_engine(local).close()  # Fills the cache.
    with ExitStack() as stack:
        server = stack.enter_context(running_server("-a", adapter))
        sshd = stack.enter_context(running_sshd(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        host, config, command = sshd.options(before=f"HOME='{Path.home()}'")[1::2]
        ways = {
            "local": local,
            "--url": Settings(url=server.url),
            "--ssh": replace(local, ssh=host, ssh_config=config, ssh_command=command),
            "--ray local": replace(local, ray="local"),
        }
        engines, opening, figures = {}, {}, defaultdict(list)
        for name, settings in ways.items():
            began = time.perf_counter()
            engines[name] = stack.enter_context(open_engine(settings, serving=name == "--ray local"))
            opening[name] = time.perf_counter() - began
            engines[name].submit(request("Hi", 2)).result()
        for turn in range(ROUNDS):
            results = {name: measure(engine, turn) for name, engine in engines.items()}
            for name, (numbers, texts) in results.items():
                assert texts == results["local"][1], f"{name} gave other answers."
                figures[name].append(numbers)
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in figures.items()
    }
    print(f"| | Start, s | First token, ms | One answer, tokens/s | {ROWS} at once, tokens/s |\n|---|---|---|---|---|")
    for name, (first, *speeds) in medians.items():
        cells = [f"{ours:.0f} ({ours / own:.2f}×)" for ours, own in zip(speeds, medians["local"][1:], strict=True)]
        print(f"| {name} | {opening[name]:.1f} | {first * 1000:.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
