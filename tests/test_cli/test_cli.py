"""What all the commands share: help, errors, sources, pipes and terminals."""

import ast
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pthrs
from support import cli, fixtures, forge

COMMANDS = ("ls", "show", "check", "stats", "diff", "convert", "rewrite")
MODEL = fixtures.path("model.pth")
MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "cli.md"
HOSTILE = ("\x1b[2Ja\x1b]0;title\x07", "two\nlines\r", "\x9b31m\u202e", "\ud800", "[red]重み[/]")


def command_line(command, source, folder):
    output = [folder / "out.pth", "--overwrite"]
    second = {"diff": [MODEL], "convert": output, "rewrite": output}
    return [command, source, *second.get(command, [])]


@pytest.fixture
def samples(tmp_path, monkeypatch):
    for name in ("model.pth", "last.ckpt"):
        shutil.copy(fixtures.path(name), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_the_help_work(command, samples):
    stems = {"model": "model", "base-model": "model", "pipeline/vae": "diffusion_pytorch_model"}
    for folder, stem in stems.items():
        os.makedirs(folder)
        pthrs.convert("model.pth", f"{folder}/{stem}.safetensors")
        Path(folder, "config.json").write_text("{}")
    Path("pipeline", "model_index.json").write_text("{}")
    status, text, _ = cli.run(command, "--help")
    examples = text.partition("examples:\n")[2].splitlines()
    assert (status, bool(examples)) == (0, True)
    for example in examples:
        result = cli.run(*shlex.split(example)[1:])
        refused = command == "check" and "last.ckpt" in example
        assert result.status == refused, example
        assert ("Namespace" in result.err) if "--plain" in example else not result.err, example


def test_the_examples_in_the_manual_print_what_it_says(samples):
    examples = re.findall(r"(?ms)^\$ pthrs (.*?)\n(.*?)(?=^\$ |^```)", MANUAL.read_text("utf-8"))
    assert {line.split()[0] for line, _ in examples} == set(COMMANDS)
    for line, output in examples:
        result = cli.run(*shlex.split(line))
        assert result.err == "", line
        assert result.out.replace("\\", "/") == output, line


def test_the_manual_has_every_flag_and_no_other():
    manual = MANUAL.read_text("utf-8")
    helps = " ".join(cli.run(*command, "--help").out for command in [[], *zip(COMMANDS)])
    flags = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*")
    assert set(flags.findall(manual)) == set(flags.findall(helps))


def test_version():
    assert cli.run("--version") == (0, f"pthrs {pthrs.__version__}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_source_that_does_not_open_is_one_line(command, flags, tmp_path):
    path = tmp_path / "model.pth"
    # With --json, `check` has a result even for this.
    line = [*command_line(command, path, tmp_path), *flags * (command != "check")]
    cli.run(*line).assert_error(f"{path}: No such file")
    path.write_text("<!DOCTYPE html><html>Sign in</html>")
    cli.run(*line).assert_error(str(path), "HTML")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "COMMAND"),
        (["ls"], "SOURCE"),
        (["ls", MODEL, "--tre"], "--tre"),
        (["ls", MODEL, "--depth", "0"], "from 1 up"),
        (["ls", MODEL, "--root", "layer"], "'layers'"),
        (["ls", MODEL, "--names", "embed.wieght"], "'embed.weight'"),
        (["ls", MODEL, "--exclude", "x*"], "'x*'"),
        (["ls", MODEL, "--limit", "max_tensors=2"], "--limit max_tensors=N"),
        (["ls", MODEL, "--limit", "size=2"], "max_bytes, max_objects"),
        (["ls", MODEL, "--limit", "max_bytes=lots"], "5GB"),
        (["stats", MODEL, "--limit", "max_bytes=1kB"], "max_bytes (1000)"),
        (["diff", MODEL, MODEL, "--atol", "nan"], "finite"),
        (["diff", "-", "-"], "only one"),
    ],
)
def test_bad_arguments(args, words):
    cli.run(*args).assert_error(words)


@pytest.mark.parametrize(
    "args",
    [
        ["https://me:hunter2@127.0.0.1/model.pth"],
        ["ls", MODEL, "https://127.0.0.1/model.pth?token=hunter2"],
        ["ls", MODEL, "--storage-options", '{"secret": hunter2}'],
    ],
)
def test_a_usage_error_repeats_no_secret(args):
    result = cli.run(*args)
    result.assert_error()
    assert "hunter2" not in result.err


@pytest.mark.parametrize("command", COMMANDS)
def test_opening_flags_reach_every_command(command, backend, tmp_path):
    path = tmp_path / "bundle.zip"
    path.write_bytes(
        forge.zipped({"a.pth": fixtures.data("tiny.pth"), "b.pth": MODEL.read_bytes()})
    )
    line = command_line(command, path, tmp_path)
    if command != "check":  # which examines them all
        cli.run(*line).assert_error("'a.pth'", "--member")
    line += ["--old-member" if command == "diff" else "--member", "b.pth", "--backend", backend]
    assert cli.run(*line).status == 0
    cli.run(*line, "--limit", "max_objects=3").assert_error("max_objects")


def test_a_url_with_storage_options(tmp_path):
    pytest.importorskip("fsspec")
    archive = tmp_path / "archive.zip"
    archive.write_bytes(forge.zipped({"inner.pth": MODEL.read_bytes()}))
    options = f'{{"fo": "{archive.as_posix()}"}}'
    result = cli.run("ls", "zip://inner.pth", "--storage-options", options, "--json")
    assert [t["name"] for t in result.json["tensors"]] == list(fixtures.expected("model.pth"))


@pytest.mark.parametrize("command", ["ls", "convert"])
def test_standard_input(command, tmp_path):
    line = [*cli.COMMAND, *command_line(command, "-", tmp_path), "--names", "embed.*"]
    done = subprocess.run(line, input=MODEL.read_bytes(), capture_output=True, check=True)
    assert (b"1 tensor," if command == "ls" else b"1 file,") in done.stdout


def test_warnings_are_lines_on_standard_error():
    result = cli.run("stats", fixtures.path("meta.pth"), "--json")
    assert result.status == 0
    assert any(tensor["problem"] for tensor in result.json["tensors"])
    assert re.fullmatch(r"pthrs: warning: .*meta.*\n", result.err)


@pytest.fixture
def hostile(tmp_path):
    weight = forge.tensor(np.ones(2, np.float32))
    tensors = dict.fromkeys(HOSTILE, weight)
    others = [*HOSTILE, forge.Call("\x1b[5m.\x07"), forge.Name("\x1b[5m.x"), {HOSTILE: 1}]
    return cli.saved(tmp_path / "[bold]重み.pth", tensors | {"others": others})


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_text_from_a_file_stays_text(hostile, encoding, flags, backend, tmp_path):
    lines = [command_line(command, hostile, tmp_path) for command in COMMANDS]
    lines += [["ls", hostile, "--tree"], ["show", hostile, HOSTILE[0]], ["show", hostile, "none"]]
    for line in lines:
        result = cli.run(*line, *flags, encoding=encoding)
        assert (result.out + result.err).replace("\n", "").isprintable(), line
        assert "UnicodeEncodeError" not in result.err
        assert result.status < 2 or line[0] == "convert" or line[-1] == "none", result


def test_odd_names_are_escaped_in_text_and_exact_in_json(hostile):
    names = [tensor["name"] for tensor in cli.run("ls", hostile, "--json").json["tensors"]]
    assert names == list(pthrs.load(hostile))
    shown = [line.split()[0] for line in cli.run("ls", hostile).words[1:6]]
    assert shown[:3] == [r"\x1b[2Ja\x1b]0;title\x07", r"two\nlines\r", r"\x9b31m\u202e"]
    assert shown[4] == "[red]重み[/]"


@pytest.mark.parametrize(
    ("args", "status"),
    [(["ls", MODEL], 0), (["--help"], 0), (["diff", MODEL, fixtures.path("tiny.pth")], 1)],
)
def test_a_closed_pipe_is_quiet_and_keeps_the_status(args, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*cli.COMMAND, *args], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*cli.COMMAND, "ls", MODEL], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"pthrs: error: No space left on device\n")


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_an_interrupt_is_quiet():
    # A shell starts background jobs with the signal ignored, which Python would inherit.
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*cli.with_prelude(heeding), "ls", "-"], **pipes) as process:
        # More than a pipe holds, so this returns only once the command is reading.
        process.stdin.write(bytes(1 << 21))
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"")
    assert process.returncode == 130


@pytest.mark.parametrize("command", ["check", "stats", "diff", "convert"])
@pytest.mark.parametrize("rich", [True, False])
def test_a_progress_bar_on_a_terminal(command, rich, tmp_path):
    if rich:
        pytest.importorskip("rich")
    python = cli.COMMAND if rich else cli.with_prelude("import sys; sys.modules['rich'] = None")
    status, text = cli.on_terminal(*command_line(command, MODEL, tmp_path), command=python)
    assert status == 0
    assert ("━━━" if rich else "[####################] 100%") in text


@pytest.mark.parametrize("columns", [40, 72, 200])
def test_tables_fit_the_terminal_and_lose_nothing(columns, tmp_path):
    names = ["a", "b.bias", "encoder.layers.11.attention.q.weight"]
    path = cli.saved_arrays(
        tmp_path / "model.pth", **dict.fromkeys(names, np.arange(-99.0, 99) / 7)
    )
    status, text = cli.on_terminal("stats", path, columns=columns, NO_COLOR="1", TERM="dumb")
    assert status == 0
    assert max(map(len, text.splitlines())) <= columns
    assert text.split() == cli.run("stats", path).out.split()


def test_colour_only_on_a_terminal_that_wants_it():
    assert "\x1b[1mname" in cli.on_terminal("ls", MODEL)[1]
    assert "\x1b" not in cli.on_terminal("ls", MODEL, NO_COLOR="1")[1]


def test_ls_imports_nothing_heavy(backend):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    status, text = cli.on_terminal("ls", MODEL, command=cli.with_prelude(report))
    assert (status, "numpy" in text.split()) == (0, True)
    heavy = {"rich", "fsspec", "ml_dtypes", "torch", "dask", "asyncio", "concurrent", "logging"}
    assert not heavy.intersection(text.split())


def test_the_commands_use_no_private_means_of_reading():
    helpers = {"_base.dtypes", "_base.errors", "_base.weights_only", "_base.patterns"}
    helpers |= {"_graph.steps", "_inspect.parts", "_inspect.check.common", "_io.remote.urls"}
    for path in Path(pthrs.__file__).with_name("_cli").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level != 1:
                private = node.level or node.module.startswith("pthrs.")
                assert not private or node.module in helpers, path
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", path
