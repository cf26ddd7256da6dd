# shellcheck shell=bash
# For the scripts that run dstrain on a machine that may not be the one that built it.

programs_were_copied() { [[ -x $DSTRAIN_BUILD_DIR/dstrain && ! -f $DSTRAIN_BUILD_DIR/CMakeCache.txt ]]; }

# use_libtorch_of PYTHON. Copied programs remember where LibTorch was on the machine that built them.
use_libtorch_of() {
  local packages folder
  packages=$("$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0] + "/..")')
  for folder in "$packages"/torch/lib "$packages"/nvidia/*/lib; do
    export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  done
}
