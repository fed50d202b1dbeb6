import json

import pytest

from support.cli import invoke
from support.sshd import running_sshd

PROMPTS = ["Hi", "你好 🌊", "$(touch pwned); `touch pwned` \"' \\ \n@llmctl []", *(f"Row {n}" for n in range(9))]


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as running:
        yield running


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Chat rows with references. One is too long for the context, and must fail alone."""
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    lines = [{"prompt": prompt, "response": f"答 {n}"} for n, prompt in enumerate([*PROMPTS, "long " * 200])]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def batch(rows):
    """The lines that a greedy batch gives with some options."""

    def lines(*options):
        done = invoke("generate", "-i", rows, "-o", "-", "--temperature", 0, "--max-tokens", 24, *options)
        assert done.stdout, done.stderr
        return [json.loads(line) for line in done.stdout.split("\n")[:-1]]

    return lines


@pytest.fixture(scope="session")
def local_lines(batch, tiny_adapter):
    """From the fast runner in this process. It also fills the cache, so that later loads import no torch."""
    lines = batch("-a", tiny_adapter, "--runner", "fast")
    assert len({line["generation"]["text"] for line in lines[:-1]}) > 3
    assert lines[-1]["error"]["code"] == "context_length_exceeded"
    return lines


@pytest.fixture(scope="session")
def compared(rows):
    def table(*options):
        done = invoke("compare", "-i", rows, "--limit", 4, "--max-tokens", 8, "--json", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return table
