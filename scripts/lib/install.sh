# shellcheck shell=bash
# Installs what is missing: system packages with apt, and Python packages into $VENV. Nothing here uses the
# network when everything is present, or when DSTRAIN_INSTALL is 0.

may_install() { [[ ${DSTRAIN_INSTALL:-1} != 0 ]]; }

apt_get() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120 "$@" >&2
}

# install_packages PACKAGE[:COMMAND]...
# A package counts as present when its command is, wherever that came from. Failure is only a warning: a library
# may be in a prefix that apt does not know, and the step that needs it will say so if it is not.
install_packages() {
  may_install || return 0
  local entry missing=()
  for entry; do
    if [[ $entry == *:* ]]; then
      has_command "${entry#*:}" && continue
    elif [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$entry" 2>/dev/null) =~ (^|$'\n')installed ]]; then
      continue
    fi
    missing+=("${entry%:*}")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! has_command apt-get; then
    warn "this system has no apt; it needs its own equivalents of: ${missing[*]}"
    return 0
  fi
  say "Installing ${missing[*]}"
  apt_get update || true
  apt_get install -y --no-install-recommends "${missing[@]}" ||
    warn "could not install them; ask an administrator to run: apt-get install ${missing[*]}"
}

is_recent_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

# Prints a Python that is recent enough for test/requirements.txt. Ubuntu 22.04's python3 is not.
find_recent_python() {
  local python
  for python in python3 python3.{14,13,12,11}; do
    if is_recent_python "$python"; then echo "$python" && return; fi
  done
  return 1
}

# For the start of a script that will need test/requirements.txt, so that it fails before it builds.
require_recent_python() {
  if [[ -x $VENV/bin/python ]]; then
    is_recent_python "$VENV/bin/python" ||
      refuse "the tests need Python 3.11 or later, and $VENV has an older one. Install a later one, and remove that folder"
  else
    has_command python3 || install_packages python3-venv
    find_recent_python >/dev/null ||
      refuse "the tests need Python 3.11 or later. Install it with its venv module; on Ubuntu 22.04 that is python3.11-venv"
  fi
}

make_venv() {
  "$VENV/bin/python" -c 'import pip' 2>/dev/null && return 0
  may_install || die "$VENV is missing and DSTRAIN_INSTALL is 0"
  local python
  python=$(find_recent_python) || python=python3 # LibTorch alone comes with any.
  "$python" -c 'import ensurepip' 2>/dev/null || install_packages "$python-venv"
  "$python" -m venv --clear "$VENV" || die "cannot create a Python environment in $VENV"
}

pip_install() { "$VENV/bin/python" -m pip install --disable-pip-version-check "$@" >&2; }

find_nvcc() { PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:/usr/local/cuda/bin command -v nvcc; }

# package_of_python NAME PYTHON: prints the folder of an interpreter's package, without the seconds that importing it takes.
package_of_python() {
  "$2" -c "from importlib.metadata import distribution; print(distribution('$1').locate_file('$1'))" 2>/dev/null
}

torch_of_python() { package_of_python torch "$1"; }

# Without the CUDA toolkit, PyTorch's CPU wheel saves gigabytes. It is on an index of its own, which is left alone
# where pip has been told where to get packages.
wants_cpu_wheel() {
  ! find_nvcc >/dev/null && ! [[ $("$VENV/bin/python" -m pip config list) =~ index-url|no-index|find-links ]]
}

install_torch() {
  make_venv
  torch_of_python "$VENV/bin/python" >/dev/null && return 0
  local pin
  pin=$(grep '^torch==' "$REPO/test/requirements.txt")
  say "Installing $pin into $VENV"
  if wants_cpu_wheel; then
    pip_install --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu "$pin" && return 0
    warn "PyTorch's CPU wheel could not be fetched; taking the larger one from pip's default index"
  fi
  pip_install "$pin" || die "could not install $pin; set DSTRAIN_TORCH_DIR to a LibTorch, 2.10 or later"
}

# Only the wheel's C++ libraries are used, so a Python that is too old for it can still fetch it, into a folder.
install_arrow() {
  make_venv
  local pin place=()
  pin=$(grep '^pyarrow==' "$REPO/test/requirements.txt") || return 1
  is_recent_python "$VENV/bin/python" || place=(--python-version 3.11 --upgrade --target "$CACHE_DIR/arrow")
  say "Installing $pin, for Parquet files"
  pip_install --no-deps --only-binary=:all: "${place[@]}" "$pin"
}

install_test_requirements() {
  if may_install; then
    install_torch
    pip_install --quiet -r "$REPO/test/requirements.txt" ||
      die "could not install test/requirements.txt, which needs Python 3.11 or later, into $VENV"
    pip_install --quiet --no-deps -r "$REPO/test/requirements-files.txt" ||
      die "could not install test/requirements-files.txt into $VENV"
  fi
  [[ -x $VENV/bin/pytest ]] || die "$VENV lacks the packages in test/requirements.txt"
}

# shellcheck disable=SC2034  # Used by the scripts that source this file.
LINT_PACKAGES=(git:git jq:jq shellcheck:shellcheck)

# The release that the code is kept clean for. Others format and warn a little differently.
CLANG_RELEASE=22

# Prints the newest release, up to ours, among the names such as clang-tidy-18 on standard input.
newest_release() {
  sed -n 's/^clang-tidy-\([0-9]\+\)\( .*\)\?$/\1/p' | awk -v limit=$CLANG_RELEASE '$1 <= limit' | sort -n | tail -1
}

offered_release() { { apt-cache search --names-only '^clang-tidy-[0-9]+$' 2>/dev/null || true; } | newest_release; }

# Sets CLANG_TIDY and CLANG_FORMAT, after installing them if they are missing.
# shellcheck disable=SC2034
choose_clang() {
  local release=$CLANG_RELEASE
  if ! has_command "clang-tidy-$release" && may_install && has_command apt-get; then
    [[ $(offered_release) == "$release" ]] || apt_get update || true
    release=$(offered_release)
  fi
  if [[ -n $release ]]; then
    install_packages "clang-tidy-$release:clang-tidy-$release" "clang-format-$release:clang-format-$release"
  fi
  release=$({ compgen -c clang-tidy- || true; } | newest_release)
  CLANG_TIDY=clang-tidy${release:+-$release}
  CLANG_FORMAT=clang-format${release:+-$release}
  [[ $release == "$CLANG_RELEASE" ]] || warn "using $CLANG_TIDY; the code is kept clean for release $CLANG_RELEASE"
}
