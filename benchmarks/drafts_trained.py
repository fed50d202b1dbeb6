"""A check on drafts.py's replays: adapters really trained on SmolLM2 write their own answers, with drafts or none."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from drafts import ACCEPTED, ANSWER_TOKENS, HELD_OUT, OFF, TASKS, acceptance, lines_of

from llmctl import Finish, Request, Sampling, Settings, open_engine

TRAINER = Path(__file__).parent.parent / "examples" / "train.py"


def train(chats: list[list[dict[str, str]]], adapter: Path) -> Path:
    """Returns the file of training rows. An adapter that is there already is reused."""
    adapter.parent.mkdir(parents=True, exist_ok=True)
    rows = adapter.with_suffix(".jsonl")
    rows.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8")
    if not adapter.exists():
        subprocess.run([sys.executable, TRAINER, adapter, "--rows", rows], check=True, stdout=sys.stderr)
    return rows


def measure(task: str, folder: Path) -> tuple[list[Finish], list[Finish]]:
    """How the unseen prompts' answers ended, with drafts and without."""
    chats = [
        [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]
        for row in map(json.loads, lines_of(task))
    ]
    rows = train(chats[HELD_OUT:], adapter := folder / "trained" / task)
    given = {"adapters": (str(adapter),), "trained_with": (str(rows),), "device": "cpu"}
    finishes: tuple[list[Finish], list[Finish]] = ([], [])
    with open_engine(Settings(**given, draft=True)) as on, open_engine(Settings(**given, draft=False)) as off:
        for chat in chats[:HELD_OUT]:
            request = Request(messages=chat[:1], sampling=Sampling(temperature=0, max_tokens=ANSWER_TOKENS))
            drafted, plain = (engine.submit(request).result() for engine in (on, off))
            if drafted.text != plain.text:
                raise SystemExit(f"Drafts changed an answer, from {plain.text!r} to {drafted.text!r}.")
            finishes[0].append(drafted.finish)
            finishes[1].append(plain.finish)
    return finishes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["sql"], choices=TASKS)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    print(f"| | Times {OFF} | {ACCEPTED} |\n|---|---|---|")
    for task in options.tasks:
        on, off = measure(task, options.folder)
        gain = sum(finish.timing.decode for finish in off) / sum(finish.timing.decode for finish in on)
        print(f"| {TASKS[task]} | {gain:.2f} | {acceptance(on)} |", flush=True)


if __name__ == "__main__":
    main()
