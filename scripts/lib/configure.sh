# shellcheck shell=bash
# Gets a machine from nothing to a configured build folder, and builds in it.

# shellcheck source=scripts/lib/install.sh
source "$REPO/scripts/lib/install.sh"

BUILD_PACKAGES=(
  g++:g++ cmake:cmake ninja-build:ninja ccache:ccache openmpi-bin:mpirun curl:curl unzip:unzip ca-certificates
  libopenmpi-dev zlib1g-dev nlohmann-json3-dev libcli11-dev libutf8proc-dev libxxhash-dev libfmt-dev doctest-dev
  libjpeg-dev libpng-dev libwebp-dev libstb-dev libexif-dev libpcre2-dev libcsv-dev
)

# Whether a folder holds LibTorch 2.10 or later.
is_usable_torch() {
  local header=$1/include/torch/headeronly/version.h
  [[ -f $header && -f $1/lib/libtorch_cpu.so ]] &&
    awk '$2 == "TORCH_VERSION_MAJOR" { major = $3 } $2 == "TORCH_VERSION_MINOR" { minor = $3 }
         END { exit !(major * 1000 + minor >= 2010) }' "$header"
}

configured() { sed -n "s/^$1:[A-Z]*=//p" "$DSTRAIN_BUILD_DIR/CMakeCache.txt" 2>/dev/null || true; }

configured_torch() { configured DSTRAIN_TORCH_DIR; }

# Prints the LibTorch to build with. The build folder's own comes first, since a change recompiles everything.
choose_torch() {
  if [[ -n ${DSTRAIN_TORCH_DIR:-} ]]; then
    is_usable_torch "$DSTRAIN_TORCH_DIR" ||
      refuse "DSTRAIN_TORCH_DIR is $DSTRAIN_TORCH_DIR, which does not hold the include/ and lib/ of LibTorch 2.10" \
        "or later; correct it, or unset it to have one installed"
    realpath -s -- "$DSTRAIN_TORCH_DIR"
    return
  fi
  local folder
  for folder in "$(configured_torch)" "$(torch_of_python "$VENV/bin/python")" "$(torch_of_python python3)"; do
    if is_usable_torch "$folder"; then
      printf '%s\n' "$folder"
      return
    fi
  done
  may_install || refuse "no LibTorch 2.10 or later was found and DSTRAIN_INSTALL is 0; set DSTRAIN_TORCH_DIR"
  install_torch
  torch_of_python "$VENV/bin/python"
}

# Whether a folder holds pyarrow 27 or later.
is_usable_arrow() {
  local header=$1/include/arrow/util/config.h
  [[ -f $header ]] && awk '$2 == "ARROW_VERSION_MAJOR" { major = $3 } END { exit !(major >= 27) }' "$header"
}

find_arrow() {
  local folder
  for folder in "$(configured DSTRAIN_ARROW_DIR)" "$(package_of_python pyarrow "$VENV/bin/python")" \
    "$CACHE_DIR/arrow/pyarrow" "$(package_of_python pyarrow python3)"; do
    if is_usable_arrow "$folder"; then printf '%s\n' "$folder" && return; fi
  done
  return 1
}

# Prints the Arrow to build with, or nothing. Only Parquet needs it, so a machine that cannot get it still builds.
choose_arrow() {
  if [[ -n ${DSTRAIN_ARROW_DIR:-} ]]; then
    is_usable_arrow "$DSTRAIN_ARROW_DIR" ||
      refuse "DSTRAIN_ARROW_DIR is $DSTRAIN_ARROW_DIR, which is not the folder of pyarrow 27 or later; correct it, or" \
        "unset it to have one installed"
    realpath -s -- "$DSTRAIN_ARROW_DIR"
    return
  fi
  find_arrow || { may_install && (install_arrow) && find_arrow; } ||
    warn "pyarrow is not installed, so this build reads no Parquet files. DSTRAIN_ARROW_DIR can name its folder"
}

configure() {
  install_packages "${BUILD_PACKAGES[@]}"
  local torch arrow flags generator=()
  torch=$(choose_torch)
  arrow=$(choose_arrow)
  # CMake's cache also holds the paths of the libraries that came with the previous LibTorch.
  [[ $(configured_torch) == "$torch" ]] || rm -rf "$DSTRAIN_BUILD_DIR"/{CMakeCache.txt,CMakeFiles}
  [[ -f $DSTRAIN_BUILD_DIR/CMakeCache.txt ]] || generator=(-G Ninja)
  read -ra flags <<<"${DSTRAIN_CMAKE_FLAGS:-}"
  cmake -S "$REPO" -B "$DSTRAIN_BUILD_DIR" "${generator[@]}" -DDSTRAIN_TORCH_DIR:PATH="$torch" \
    -DDSTRAIN_ARROW_DIR:PATH="$arrow" "${flags[@]}"
}

build_targets() { cmake --build "$DSTRAIN_BUILD_DIR" --parallel "$(parallel_jobs)" --target "$@"; }

# One job a core, but only one for each 2 GiB of memory: files that include ATen are large.
parallel_jobs() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local cores bytes limit
  cores=$(env -u OMP_NUM_THREADS nproc)
  bytes=$(($(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo) * 1024))
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  local fit=$((bytes >> 31 > 0 ? bytes >> 31 : 1))
  echo $((cores < fit ? cores : fit))
}
