"""The manual's examples run and give what it says, and its links lead somewhere.

A comment before a block of code changes how it is run: `<!-- not run -->`, or
`<!-- needs: torch -->` with the packages that the plain test command does not install.
"""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

import pthrs
from support import cli, fixtures

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs" / "guides"
SAMPLES = fixtures.path("manual")
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
# The other pages' commands name files that the reader supplies, or have tests of their own.
PAGES_WITH_COMMANDS = [ROOT / "README.md", *GUIDES.glob("*.md")]
# These are installed only by scripts/test-libraries.
LIBRARIES = {"transformers", "lightning", "peft"}
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```(python|console|sh)\n(.*?)```", re.DOTALL)


class Example(NamedTuple):
    language: str
    code: str
    needs: frozenset[str]


def examples(page):
    found = []
    for note, language, code in BLOCK.findall(page.read_text("utf-8")):
        if note != "not run" and (language == "python" or page in PAGES_WITH_COMMANDS):
            needs = note.removeprefix("needs:").replace(",", " ").split()
            found.append(Example(language, code, frozenset(needs)))
    return found


def packages_needed(page):
    return {package for example in examples(page) for package in example.needs}


def run_shell(code):
    """Run the lines that call pthrs or cut a file short. Installers and servers are left out."""
    for line in code.splitlines():
        if line.startswith("pthrs "):
            result = cli.run(*shlex.split(line)[1:])
            assert result.status == 0, (line, result.err)
            assert result.err == "" or "--errors skip" in line, (line, result.err)
        elif cut := re.fullmatch(r"head -c (\d+) (\S+) > (\S+)", line):
            size, source, destination = cut.groups()
            Path(destination).write_bytes(Path(source).read_bytes()[: int(size)])


def run_console(code):
    for line, output in re.findall(r"(?ms)^\$ pthrs (.*?)\n(.*?)(?=^\$ |\Z)", code):
        result = cli.run(*shlex.split(line))
        assert (result.out + result.err).replace("\\", "/") == output, line


def run_page(page, installed=frozenset()):
    """Run a page's examples in order, and return the variables that they leave."""
    variables = {"__name__": "example"}
    for example in examples(page):
        if not example.needs <= installed:
            continue
        if example.language == "python":
            exec(compile(example.code, page.name, "exec"), variables)
        elif example.language == "console":
            run_console(example.code)
        else:
            run_shell(example.code)
    for value in variables.values():
        if isinstance(value, pthrs.Checkpoint):
            value.close()
    return variables


def pages(condition):
    return pytest.mark.parametrize(
        "page", list(filter(condition, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix()
    )


@pytest.fixture
def samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pages(lambda page: any(not example.needs for example in examples(page)))
def test_examples_run(page, backend, samples):
    run_page(page)


@pages(lambda page: packages_needed(page) - LIBRARIES)
def test_examples_with_other_packages_run(page, external, samples):
    packages = packages_needed(page) - LIBRARIES
    for package in packages:
        external.module(package)
    run_page(page, packages)


@pages(lambda page: packages_needed(page) & LIBRARIES)
def test_examples_with_libraries_run(page, library, samples):
    for package in packages_needed(page):
        library(package)
    run_page(page, packages_needed(page))


def test_transformers_loads_each_release(library, samples):
    run_page(GUIDES / "release.md")
    run_page(GUIDES / "transform.md")
    folders = ["release", "from-trainer", "from-lightning", "from-fsdp", "from-dcp", "renamed"]
    for folder in [*folders, "sharded", "dequantized", "averaged", "merged"]:
        _, report = library("transformers").AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values()), (folder, report)


def assert_close(actual, expected, **tolerances):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        np.testing.assert_allclose(actual[name], array, **tolerances, err_msg=name)


def computed_by_torch(name):
    with np.load(SAMPLES / "values" / f"{name}.npz") as values:
        # The head is tied to the embedding, so a folder holds it once.
        return {key: values[key] for key in values if key != "lm_head.weight"}


def test_the_averaging_recipe_gives_the_mean(samples):
    run_page(GUIDES / "transform.md")
    first = load_file("run/checkpoint-1/model.safetensors")
    second = load_file("run/checkpoint-2/model.safetensors")
    assert not any(np.array_equal(first[name], second[name]) for name in first)
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert_close(load_file("averaged/model.safetensors"), mean, rtol=1e-6)


def test_the_lora_recipe_gives_what_peft_does(samples):
    run_page(GUIDES / "transform.md")
    assert_close(load_file("merged/model.safetensors"), computed_by_torch("merged"), atol=1e-6)


def test_the_lora_recipe_writes_nothing_for_an_adapter_that_it_cannot_merge(samples):
    merge_lora = run_page(GUIDES / "transform.md")["merge_lora"]
    magnitudes = "base_model.model.model.layers.0.mlp.up_proj.lora_magnitude_vector"
    tensors = pthrs.load("adapter") | {magnitudes: np.ones(9, np.float32)}
    pthrs.save(tensors, "adapter/adapter_model.safetensors", overwrite=True)
    with pytest.raises(ValueError, match=r"not merged.*lora_magnitude_vector"):
        pthrs.save(merge_lora("base", "adapter"), "dora/", like="base")
    assert not Path("dora").exists()


def test_the_dequantized_folder_has_the_values_that_torch_computes(samples):
    run_page(GUIDES / "transform.md")
    assert_close(pthrs.load("dequantized"), computed_by_torch("dequantized"), rtol=2**-8)
    assert "quantization_config" not in json.loads(Path("dequantized/config.json").read_text())


def test_the_jax_recipe_lays_out_each_kind_of_layer_as_flax_does(samples):
    params = run_page(GUIDES / "load.md")["params"]
    saved = pthrs.load("net.pth")
    expected = {
        "embed": {"embedding": saved["embed.weight"]},
        "conv": {
            "kernel": np.einsum("oihw->hwio", saved["conv.weight"]),
            "bias": saved["conv.bias"],
        },
        "norm": {"scale": saved["norm.weight"], "bias": saved["norm.bias"]},
        "head": {"kernel": saved["head.weight"].T, "bias": saved["head.bias"]},
    }
    np.testing.assert_equal(params, expected)


@pages(None)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_package_and_the_crate_have_one_version():
    crate = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))
    assert pthrs.__version__ == crate["package"]["version"]
