"""scripts/build and scripts/test: which LibTorch they take, what they install and run, with stand-ins."""

import re

import pytest


@pytest.fixture
def project(make_project):
    return make_project()


def configured(project, name="DSTRAIN_TORCH_DIR"):
    lines = (project.folder / "build/CMakeCache.txt").read_text().splitlines()
    return next(line.partition("=")[2] for line in lines if line.startswith(f"{name}:"))


def stand_in(project, path, body):
    project.write(f"../{path}", f"#!/bin/bash\n{body}\n").chmod(0o755)


def allow_installs(project, missing_package):
    """Returns the file that lists the calls to apt."""
    home = project.folder.parent
    stand_in(project, "bin/dpkg-query", f"[[ ${{@: -1}} != {missing_package} ]] && echo installed")
    stand_in(project, "bin/apt-get", 'echo "$*" >> ~/apt.log')
    stand_in(project, "bin/sudo", '"$@"')
    stand_in(project, "bin/python3", "exit 1")
    stand_in(project, "bin/ccache", "exit 1")
    project.environment |= {"DSTRAIN_INSTALL": "1", "PATH": f"{home}/bin:{project.environment['PATH']}"}
    return home / "apt.log"


def test_a_build_keeps_its_libtorch_until_another_is_named(project):
    apt_log = allow_installs(project, missing_package="none")
    project.run("build")
    assert (project.folder / "build/dstrain").exists()
    assert "no work to do" in project.run("build", DSTRAIN_TORCH_DIR="")
    newer = project.torch("newer", minor=11)
    project.run("build", DSTRAIN_TORCH_DIR=str(newer))
    assert configured(project) == str(newer)
    assert not apt_log.exists()


def test_an_old_libtorch_is_refused(project):
    old = str(project.torch("old", minor=9))
    assert "2.10" in project.run("build", status=2, DSTRAIN_TORCH_DIR=old)


def test_only_what_is_missing_is_installed(project):
    apt_log = allow_installs(project, missing_package="libxxhash-dev")
    torch = project.torch("wheel", minor=11)
    project.write("test/requirements.txt", "numpy==1\ntorch==2.11.0\n")
    python = f"""case $* in
      *"pip install"*) echo "${{@: -1}}" >> ~/pip.log ;;
      *distribution*) [[ -f ~/pip.log ]] && echo '{torch}' ;;
    esac"""
    stand_in(project, ".cache/dstrain/venv/bin/python", python)
    project.run("build", DSTRAIN_TORCH_DIR="")
    assert apt_log.read_text().splitlines()[-1].endswith("--no-install-recommends libxxhash-dev")
    assert (apt_log.parent / "pip.log").read_text() == "torch==2.11.0\n"
    assert configured(project) == str(torch)


def test_arrow_is_installed_once_beside_any_libtorch_and_a_build_can_do_without(project):
    allow_installs(project, missing_package="none")
    arrow = project.write(
        "../pyarrow/include/arrow/util/config.h", "#define ARROW_VERSION_MAJOR 27\n"
    ).parents[3]
    project.write("test/requirements.txt", "torch==2.11.0\npyarrow==27.0.0\n")
    python = f"""case $* in
      *"pip install"*) [[ -z $OFFLINE ]] && echo "${{@: -1}}" >> ~/pip.log ;;
      *"distribution('pyarrow')"*) [[ -f ~/pip.log ]] && echo '{arrow.resolve()}' ;;
    esac"""
    stand_in(project, ".cache/dstrain/venv/bin/python", python)
    assert "reads no Parquet" in project.run("build", OFFLINE="1")
    for _ in range(2):
        assert "reads no Parquet" not in project.run("build")
    assert (project.folder.parent / "pip.log").read_text() == "pyarrow==27.0.0\n"
    assert configured(project, "DSTRAIN_ARROW_DIR") == str(arrow.resolve())
    assert "pyarrow 27" in project.run("build", status=2, DSTRAIN_ARROW_DIR=str(project.folder))


def test_a_python_that_is_too_old_for_the_tests_is_refused_before_anything_is_built(project):
    stand_in(project, ".cache/dstrain/venv/bin/python", "exit 1")
    assert "Python 3.11" in project.run("test", status=2)
    assert not (project.folder / "build").exists()


@pytest.mark.parametrize("failing", [None, "build", "ctest", "pytest", "lint"])
def test_the_tests_with_lint_fail_if_any_step_does_and_run_the_rest(project, failing):
    paths = {"ctest": "bin/ctest", "pytest": ".cache/dstrain/venv/bin/pytest"}
    for name, path in (paths | {"lint": f"{project.folder.name}/scripts/lint"}).items():
        stand_in(project, path, f"echo {name} ran; exit {int(name == failing)}")
    stand_in(project, ".cache/dstrain/venv/bin/python", "exit 0")
    if failing == "build":
        project.write("src/other.cpp", "#error planted\n")
    path = f"{project.folder.parent}/bin:{project.environment['PATH']}"
    output = project.run("test", "--lint", status=int(failing is not None), PATH=path)
    expected = ["lint"] if failing == "build" else ["ctest", "pytest", "lint"]
    assert re.findall(r"^(\w+) ran$", output, re.MULTILINE) == expected
