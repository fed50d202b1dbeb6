"""What 0.1.0 promised, and files that it really wrote. Additions pass. Never edit a record to make a test pass."""

import json

import pytest
from release.surface import BATCHES, FILES, MODEL, SHORT, SURFACES, listed, run_batch, serving, workplace

from support.cli import invoke

# Promises that were taken back because users gain by it. CHANGELOG.md has the upgrade step for each.
WITHDRAWN = {
    # The key of one's own server was sent to whichever server --url named.
    *(f'llmctl {name} | --api-key | variable = "LLMCTL_API_KEY"' for name in ("chat", "generate", "compare")),
}


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_that_was_released_is_gone(name, tmp_path):
    released = (FILES.with_name("promises") / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    today = set(listed(name, tmp_path))
    assert released
    assert [line for line in released if line not in today | WITHDRAWN] == []


def assert_resumes(folder, name, **where):
    output = folder / "batches" / f"{name}.jsonl"
    kept = output.read_bytes().rpartition(b"\n")[0]
    refused = run_batch(folder, name, "--min-p", 0.5, **where)
    assert (refused.returncode, "another model or other settings" in refused.stderr) == (1, True)
    done = run_batch(folder, name, **where)
    assert "Resuming after 2 of 4 rows" in done.stderr, done.stderr
    assert output.read_bytes().startswith(kept)
    resumed = lines_of(output)
    assert [line["id"] for line in resumed] == [1, 2, 3, 4]
    assert run_batch(folder, name, "--overwrite", **where).returncode == done.returncode
    fresh = lines_of(output)
    assert resumed[2:] == fresh[2:]
    # The answers may differ with the CPU, but not what was asked.
    assert [line["generation"]["prompt"] for line in resumed[:2]] == [
        line["generation"]["prompt"] for line in fresh[:2]
    ]


@pytest.mark.parametrize("name", BATCHES)
def test_a_half_done_batch_resumes(name, tmp_path):
    assert_resumes(workplace(tmp_path), name)


def test_a_half_done_batch_resumes_through_a_server(tmp_path):
    with serving(workplace(tmp_path), *MODEL) as server:
        assert_resumes(tmp_path, "url", url=server.url)


def test_a_saved_chat_goes_on(tmp_path):
    said = "/load chat.jsonl\nMore\n/save chat.jsonl\n"
    done = invoke("chat", *MODEL, *SHORT, input=said, cwd=workplace(tmp_path))
    assert done.returncode == 0, done.stderr
    old, new = lines_of(tmp_path / "chat.jsonl")
    assert [old] == lines_of(FILES / "chat.jsonl")
    assert new["messages"][:-1] == [*old["messages"], {"role": "user", "content": "More"}]
