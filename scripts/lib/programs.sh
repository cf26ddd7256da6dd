# shellcheck shell=bash
# For the scripts that run dstrain on a machine that may not be the one that built it.

programs_were_copied() { [[ -x $DSTRAIN_BUILD_DIR/dstrain && ! -f $DSTRAIN_BUILD_DIR/CMakeCache.txt ]]; }

# use_libtorch_of PYTHON. Copied programs remember where LibTorch was on the machine that built them.
use_libtorch_of() {
  local packages folder
  packages=$("$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0] + "/..")' 2>/dev/null) ||
    refuse "$1 has no PyTorch, whose LibTorch the programs need; name a Python that has it in \$PYTHON"
  for folder in "$packages"/torch/lib "$packages"/nvidia/*/lib; do
    export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  done
}

# run_with_peers SCRIPT ARGUMENT...: becomes the Python that has the peers, running the script on this build.
run_with_peers() {
  local python=python3
  [[ ! -x $VENV/bin/python ]] || python=$VENV/bin/python
  python=$(command -v "${PYTHON:-$python}") || refuse "there is no ${PYTHON:-python3}; name a Python in \$PYTHON"
  ! programs_were_copied || use_libtorch_of "$python"
  allow_mpi_anywhere
  # DeepSpeed builds its kernels with the ninja that was installed beside it.
  PATH=$(dirname "$python"):$PATH
  exec "$python" "$1" --build "$DSTRAIN_BUILD_DIR" "${@:2}"
}
