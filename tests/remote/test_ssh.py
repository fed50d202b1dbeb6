"""--ssh through the system's client, to a real sshd."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest

from llmctl import __version__
from llmctl.core import limits
from support.cli import COMMAND, invoke
from support.folders import copy_adapter
from support.heads import Reference, chat, make_head, write_rows
from support.server import PARROT, wait_for
from support.sshd import has_ended
from support.terminal import Terminal
from support.tiny import make_adapter
from support.vision import picture

ODD = "out/跑 $(touch pwned); 'a'"
NOISE = r"printf 'Welcome\n\377 no newline'; echo oops >&2; (sleep 0.3; printf later) &"


@pytest.fixture(scope="module")
def box(sshd, tiny_adapter, local_lines):
    """Its adapters are at paths that mean nothing on this side."""
    for name in (ODD, "runs/lora", "runs/lora/checkpoint-5"):
        shutil.copytree(tiny_adapter, sshd.home / name)
    return sshd


@pytest.fixture
def parrot(box, tiny_base):
    """Options for a model that pauses at each ~ of what it is told to say. Its process id goes to the file `pid`."""
    (box.home / "hold").touch()
    yield [*box.options(program=PARROT, before="echo $$ > pid; exec"), "-m", str(tiny_base), "--max-tokens", "50000"]
    (box.home / "hold").unlink(missing_ok=True)


def agent_of(box):
    return psutil.Process(int((box.home / "pid").read_text("utf-8")))


def test_a_batch_is_the_local_one_through_a_jump_host_and_a_noisy_shell(box, batch, local_lines):
    assert batch(*box.options("jumped", before=NOISE), "-a", f"lora={ODD}", "--runner", "fast") == local_lines
    assert not list(box.home.rglob("pwned"))


def test_the_hosts_settings_file_fills_in_and_the_client_imports_no_model_code(box):
    (box.home / "llmctl.toml").write_text('adapter = "runs/lora"\nsystem = "THERE"\nmax_tokens = 9', "utf-8")
    script = "import sys; from llmctl.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    args = ["generate", "Hi", "--json", "--max-tokens", "2", "--seed", "1", *box.options()]
    done = subprocess.run([sys.executable, "-c", script, *args], capture_output=True)
    (box.home / "llmctl.toml").unlink()
    line, modules = done.stdout.splitlines()
    assert b"THERE" in line and json.loads(line)["usage"]["completion_tokens"] == 2 and b"llmctl.toml" in done.stderr
    assert not {b"torch", b"numpy", b"tokenizers", b"llmctl.planning"} & set(modules.split())


def test_adapters_and_inspection_with_a_probe_are_the_hosts(box, rows):
    listing = invoke("adapters", "--json", *box.options()).stdout
    assert listing == invoke("adapters", "--json", cwd=box.home).stdout and len(json.loads(listing)) == 2
    command = ("inspect-adapter", "lora", "--json", "--probe", rows, "--quant", "none", "--template", "chatml")
    remote = json.loads(invoke(*command, *box.options()).stdout)
    assert remote == json.loads(invoke(*command, cwd=box.home).stdout) and remote["probe"][0]["loss"] > 0


def test_compare_takes_the_hosts_checkpoints(box, compared):
    remote = compared("--checkpoints", "runs/lora", *box.options())
    assert remote == compared("--checkpoints", box.home / "runs/lora")
    assert {model["model"] for model in remote["models"]} == {"base", "checkpoint-5", "final"}


def test_compare_watches_the_hosts_run_and_caches_its_answers_here(box, compared, tiny_base, cached_answers):
    make_adapter(box.home / "watched/checkpoint-5", tiny_base, seed=1)
    make_adapter(box.home / "watched", tiny_base, seed=2)
    watched = compared("--checkpoints", "watched", "--watch", *box.options())
    assert [save["model"] for save in watched.pop("watch")["checkpoints"]] == ["checkpoint-5", "final"]
    with mock.patch("llmctl.api.machine.SshMachine.open_engine", side_effect=AssertionError("Nothing is new.")):
        assert compared("--checkpoints", "watched", *box.options()) == watched


def test_compare_loads_many_checkpoints_over_one_connection(box, compared, tiny_base):
    for step in range(6):
        make_adapter(box.home / f"many/checkpoint-{step}", tiny_base, seed=step)
    remote = compared("--checkpoints", "many", "--choices", "a,b", *box.options())
    assert remote == compared("--checkpoints", box.home / "many", "--choices", "a,b") and len(remote["models"]) == 7


def test_chat_loads_one_of_the_hosts_adapters(box, tiny_base):
    command, lines = ("chat", "-m", tiny_base, "--temperature", 0, "--max-tokens", 8), "/adapter runs/lora\nHi\n/prompt"
    remote = invoke(*command, *box.options(), input=lines)
    assert remote.returncode == 0 and remote.stdout == invoke(*command, input=lines, cwd=box.home).stdout


def test_chat_lets_ssh_ask_for_a_passphrase_and_ctrl_c_ends_only_the_answer(box, parrot, tmp_path):
    with Terminal([*COMMAND, "chat", *parrot, "--ssh", "locked"], cwd=tmp_path, columns=200) as terminal:
        terminal.wait("passphrase")
        terminal.type("open sesame\r")
        terminal.wait("/help lists")
        terminal.type("[[{adapter}~]]\r")
        terminal.wait("None")
        terminal.type("\x03")
        terminal.wait("stopped")
        for child in psutil.Process(terminal.child.pid).children():  # As when Ctrl-C meets a terminal in line mode.
            child.send_signal(signal.SIGINT)
        terminal.type("[[{sampling}]]\r")
        terminal.wait('"max_tokens"')
        terminal.wait("tokens/s")
        assert "sesame" not in terminal.text


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_port_is_open_and_nothing_is_left_when_the_client_ends(box, parrot, ending):
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits it as ignored.
    command = [*COMMAND, "generate", "[[a^b]]", *parrot]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=hear_ctrl_c) as client:
        assert client.stdout.read(1) == b"a"
        agent, (ssh,) = agent_of(box), psutil.Process(client.pid).children()
        assert not agent.net_connections("inet")
        client.send_signal(ending)
        client.wait()
    assert client.returncode == (130 if ending == signal.SIGINT else -ending)
    wait_for(lambda: has_ended(agent) and has_ended(ssh), 30)


def test_the_far_end_leaves_when_heartbeats_stop():
    script = (
        "from llmctl.core import limits; limits.SSH_SILENCE_SECONDS = 0.2; from llmctl.cli.main import main; main()"
    )
    with subprocess.Popen([sys.executable, "-c", script, "--stdio"], stdin=subprocess.PIPE, stdout=-1) as agent:
        assert agent.wait(60) == 0 and __version__.encode() in agent.stdout.read()


def test_a_lost_connection_keeps_finished_rows_and_resumes(box, parrot, tmp_path):
    (tmp_path / "in.txt").write_text("[[a]]\n[[b]]\n[[c~d]]\n[[e]]\n", "utf-8")
    command, output = ("generate", "-i", tmp_path / "in.txt", *parrot), tmp_path / "in.out.jsonl"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(invoke, *command)
        wait_for(lambda: running.done() or (output.exists() and output.read_bytes().count(b"\n") == 2))
        agent_of(box).kill()
    assert "2 of 4 rows are in" in running.result().stderr and "connection to box was lost" in running.result().stderr
    (box.home / "hold").unlink()
    assert "Resuming after 2" in invoke(*command).stderr
    texts = [json.loads(line)["generation"]["text"] for line in output.read_bytes().splitlines()]
    assert texts == ["a", "b", "cd", "e"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--ssh", "closed"], "Connection refused"),
        (["--ssh", "stranger"], "Permission denied"),
        (["--ssh", "unknown"], "Host key verification failed"),
        (["--ssh-config", "missing"], "there is no file missing"),
        (["--ssh-command", "./llmctl"], "./llmctl was not found on box."),
        (["--ssh-command", "echo no such option >&2; exit 2;"], "(exit 2).\n  no such option\nInstall llmctl"),
        (["--ssh-command", "echo @llmctl-version 9.9; cat; :"], f"box has llmctl 9.9, and this is {__version__}."),
        (["nowhere"], "nowhere"),
    ],
)
def test_failures_are_explained(sshd, options, said):
    done = invoke("adapters", *sshd.options(), *options)
    assert done.returncode and said in done.stderr and "Unexpected" not in done.stderr


def test_silence_is_bounded_at_every_stage(sshd, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "SSH_SILENCE_SECONDS", 0.3)
    mute = f"echo @llmctl-version {__version__}; cat > /dev/null; :"
    assert "nothing came for 0.3 s" in invoke("adapters", *sshd.options(), "--ssh-command", mute).stderr

    monkeypatch.setattr(limits, "CONNECT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = f"Port {listener.getsockname()[1]}\n" + sshd.config.read_text("utf-8")
        (tmp_path / "config").write_text(config, "utf-8")
        assert "timed out" in invoke("adapters", *sshd.options(), "--ssh-config", tmp_path / "config").stderr

    monkeypatch.setattr(limits, "SSH_START_SECONDS", 0.5)
    assert "did not answer within" in invoke("adapters", *sshd.options(), "--ssh-command", "cat; :").stderr


def test_an_adapter_loaded_later_warns_at_this_end(box, tiny_adapter):
    copy_adapter(tiny_adapter, box.home / "blank", lambda tensors: {key: 0 * each for key, each in tensors.items()})
    done = invoke("chat", *box.options(), "-a", "runs/lora", input="/adapter blank\n")
    assert done.returncode == 0 and "warning: blank cannot change the model" in done.stderr


@pytest.mark.slow
def test_images_are_read_here_and_answered_there(box, seeing, tmp_path):
    for seed in (1, 2):
        picture(seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "3.png").write_bytes(b"No picture")
    (tmp_path / "rows.csv").write_text("prompt,image\n?,1.png\n?,3.png\n?,2.png\n", encoding="utf-8")
    command = ("generate", "-a", seeing("qwen3.5")[1], "-i", tmp_path / "rows.csv", "-o", "-", "--dtype", "fp32")
    there, here = (invoke(*command, "--temperature", 0, "--max-tokens", 5, *x).stdout for x in (box.options(), ()))
    assert there == here and here.count('"generation"') == 2 and "3.png is not a PNG" in here


@pytest.mark.slow
def test_max_pixels_and_boxes_are_the_same_there(box, seeing, tmp_path):
    picture(size=(96, 96)).save(tmp_path / "1.png")
    row = {"query": "<image>What is <bbox>?", "images": ["1.png"], "objects": {"bbox": [[3, 6, 93, 96]]}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row), encoding="utf-8")
    command = ("generate", "-a", seeing("qwen2.5-vl")[1], "-i", tmp_path / "rows.jsonl", "-o", "-", "--dtype", "fp32")
    options = ("--temperature", 0, "--max-tokens", 3, "--max-pixels", 64, "--max-seq", 160)
    there, here = (invoke(*command, *options, *place).stdout for place in (box.options(), ()))
    assert there == here and '"generation"' in here  # At its usual size, the image would not fit that context.


def test_strengths_are_applied_on_the_host(box, compared):
    remote = compared("-a", "runs/lora", "--strengths", "0.5,1", *box.options())
    assert remote == compared("-a", box.home / "runs/lora", "--strengths", "0.5,1")
    losses = {model["model"]: model["loss"] for model in remote["models"]}
    alone = compared("-a", "runs/lora", "--strength", "0.5", *box.options())
    assert (
        {model["model"]: model["loss"] for model in alone["models"]}["lora"] == losses["lora@0.5"] != losses["lora@1"]
    )


@pytest.mark.slow
def test_a_reward_model_scores_as_it_does_here(box, tiny_base, tmp_path):
    run = make_head(box.home / "judge", tiny_base, 1, facts={"head_kind": "reward"})
    file = write_rows(tmp_path / "rows.jsonl", [{"chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")}])
    reference = Reference(tiny_base, run, 1)
    scores = [reference.logits(chat("Hi", answer)).item() for answer in ("Yes", "No")]
    options = [*box.options(), "-a", "judge", "--dtype", "fp32"]
    assert float(invoke("generate", *options, "Hi ||| Yes").stdout) == pytest.approx(scores[0], abs=1e-4)
    [figures] = json.loads(invoke("compare", *options, "-i", file, "--json").stdout)["models"]
    assert figures["pair_accuracy"] == (scores[0] > scores[1])
