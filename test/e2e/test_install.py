"""The installed tree and the packages. scripts/check_install does the same at full size, from a clone."""

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import Dstrain

BARE = {"PATH": "/usr/bin:/bin"}


def output_of(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    """Installed in one place and moved to another. LibTorch's gigabytes are links, in the place of copies."""
    folder = tmp_path_factory.mktemp("install")
    install = ["cmake", "--install", build_dir, "--prefix", folder / "first", "--component"]
    output_of(*install, "program")
    output_of(*install, "arrow")
    output_of(*install, "libtorch", env=os.environ | {"CMAKE_INSTALL_MODE": "ABS_SYMLINK"})
    return (folder / "first").rename(folder / "a prefix")


def test_it_loads_only_its_own_libraries_and_the_systems(prefix):
    if not (prefix / "lib/dstrain/torch").exists():
        pytest.skip("this build does not bundle LibTorch")
    libraries = dict(
        re.findall(r"(\S+) => (.+?)(?: \(0x.*)?\n", output_of("ldd", prefix / "bin/dstrain", env=BARE))
    )
    assert "libtorch_cpu.so" in libraries
    for name, path in libraries.items():
        is_bundled = re.match(r"lib(torch|c10|cu|nv|nccl|gomp)", name) and name != "libcuda.so.1"
        assert path.startswith(str(prefix) if is_bundled else "/"), (name, path)


def test_it_trains_a_shipped_config_and_names_scripts_that_are_there(prefix, tmp_path):
    dstrain = Dstrain(prefix / "bin/dstrain", tmp_path)
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"):
        dstrain.environment.pop(name, None)
    configs = prefix / "share/dstrain/configs"
    short = {"train.max_steps": 2, "data.max_examples": 50, "train.device": "cpu", "train.output_dir": "out"}
    run = dstrain.run("--config", configs / "quickstart.json", settings=short, ranks=2)
    assert run.status == 0, run.stderr
    assert run.summary["steps"] == 2
    main_job = dstrain.run("--config", configs / "deepspeed_bsz24_config.json")
    main_job.assert_error(2, f"'{prefix}/share/dstrain/scripts/download' model")


def test_it_reads_parquet_with_its_own_arrow_and_starts_without_loading_that(prefix, tmp_path):
    assert "arrow" not in output_of("ldd", prefix / "bin/dstrain", env=BARE)
    libraries = output_of("ldd", prefix / "lib/dstrain/libdstrain_parquet.so", env=BARE)
    assert re.findall(r"lib(?:arrow|parquet)\S* => (.*)/", libraries) == [str(prefix / "lib/dstrain")] * 2
    pq.write_table(pa.table({"text": ["one two"]}), tmp_path / "a.parquet")
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\none\ntwo\n")
    settings = {"model.name": "gpt-tiny", "data.train": "a.parquet", "data.tokenizer": "."}
    run = Dstrain(prefix / "bin/dstrain", tmp_path).run("prepare", "--show", 1, settings=settings)
    assert "two" in run.stdout, run.stderr


def test_the_scripts_find_what_they_need(prefix, tmp_path):
    # The list of data sets has this one's address, and the empty mirror lacks it.
    download = [prefix / "bin/dstrain-download", "squad", "--mirror", f"file://{tmp_path}"]
    result = subprocess.run(download, cwd=tmp_path, env=BARE, capture_output=True, text=True)
    assert result.returncode == 1
    assert "v1.1.json" in result.stderr
    assert "Usage: dstrain-slurm" in output_of(prefix / "bin/dstrain-slurm", "--help", env=BARE)


def test_completion_follows_the_program(prefix):
    lines = ["", "e", "--de", "eval --", "export --", "--set train.time", "--config "]
    script = """source "$1/share/bash-completion/completions/dstrain"
    for line in "${@:2}"; do
      IFS=' ' read -ra COMP_WORDS <<<"dstrain $line"
      [[ "dstrain $line" != *' ' ]] || COMP_WORDS+=('')
      COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
      _dstrain "$1/bin/dstrain" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
      echo "${COMPREPLY[*]}"
    done"""
    answers = output_of("bash", "-c", script, "bash", prefix, *lines).splitlines()
    offers = dict(zip(lines, (set(answer.split()) for answer in answers), strict=True))
    assert offers[""] >= {
        "check",
        "plan",
        "prepare",
        "eval",
        "predict",
        "matrix",
        "verify",
        "report",
        "schema",
    }
    assert offers["e"] == {"eval", "export"}
    assert offers["--de"] == {"--deepspeed_config"}
    assert offers["eval --"] >= {"--checkpoint", "--predictions", "--config", "--set"}
    assert "--config" not in offers["export --"]
    assert offers["--set train.time"] == {"train.time_limit_s=", "train.timeout_s="}
    assert not offers["--config "]


def test_the_packages_hold_the_installed_tree(build_dir, prefix, tmp_path):
    if not shutil.which("dpkg-deb"):
        pytest.skip("this machine has no dpkg")
    without_libtorch = f"CPACK_INSTALL_CMAKE_PROJECTS={build_dir};dstrain;program;/"
    output_of("cpack", "--config", build_dir / "CPackConfig.cmake", "-D", without_libtorch, "-B", tmp_path)
    [archive], [package] = tmp_path.glob("*.tar.gz"), tmp_path.glob("dstrain_*.deb")
    output_of("dpkg-deb", "--extract", package, tmp_path / "root")

    def files_in(folder):
        names = (str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
        return {name for name in names if not name.startswith(("lib/", "share/doc/dstrain/licences/"))}

    assert files_in(prefix) >= {"bin/dstrain", "share/dstrain/scripts/slurm/many_nodes.sbatch"}
    assert files_in(tmp_path / "root/usr") == files_in(prefix)
    with tarfile.open(archive) as members:
        assert {str(Path(*Path(one.name).parts[1:])) for one in members if not one.isdir()} == files_in(
            prefix
        )
    assert "openmpi-bin" in output_of("dpkg-deb", "--field", package, "Depends")
