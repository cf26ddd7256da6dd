# shellcheck shell=bash
# Runs clang-tidy on the translation units that changed since they last passed, in this clone or any other.

TIDY_CACHE=$CACHE_DIR/clang-tidy

# Prints the compile commands of the given sources, one JSON object a line, as clang can read them: without GCC's
# precompiled header, its warnings and its code generation flags. A source appears once for each set of macros.
tidy_units() {
  jq -c --arg repo "$REPO/" '
    def path: "(\"[^\"]*\"|[^ ]+)";
    map(select((.file | ltrimstr($repo) | IN($ARGS.positional[])) and (.command | test("^[^ ]*nvcc ") | not)))
    | unique_by([.file, ([.command | scan(" -D[^ ]+")] | sort)])[]
    | {directory, file, uses_torch: (.command | test("dstrain_torch_pch")), command: (.command
        | gsub(" -include (\"[^\"]*cmake_pch[^\"]*\"|[^ ]*cmake_pch[^ ]*)| -o " + path; "")
        | gsub(" -(W|f(?!openmp))[^ ]+"; ""))}
  ' "$DSTRAIN_BUILD_DIR/compile_commands.json" --args "$@"
}

# Prints a source and every file that it reaches through quoted includes, whatever conditions surround them.
# Reading the text takes milliseconds, where the preprocessor would work through all of ATen.
included_files() {
  local queue=("$1") index name folder file
  local -A seen=(["$1"]=1)
  for ((index = 0; index < ${#queue[@]}; index++)); do
    while read -r name; do
      for folder in "${queue[index]%/*}" src test apps; do
        file=$folder/$name
        [[ -f $file ]] || continue
        [[ $name != *../* ]] || file=$(realpath --relative-to=. "$file")
        [[ -n ${seen[$file]:-} ]] || queue+=("$file")
        seen[$file]=1
      done
    done < <(sed -n 's/^ *# *include *"\(.*\)".*/\1/p' "${queue[index]}")
  done
  printf '%s\n' "${queue[@]}"
}

# What every unit's result depends on: the tools, LibTorch, the checks and this file.
tidy_common_inputs() {
  "$CLANG_TIDY" --version | grep -i version
  c++ -dumpfullversion -dumpversion
  cat "$(configured_torch)/include/torch/headeronly/version.h" scripts/lib/tidy.sh
  git ls-files -z --cached --others --exclude-standard -- '*.clang-tidy' | xargs -0 sha256sum
}

# tidy_key COMMON_INPUTS UNIT SOURCE
tidy_key() {
  local unit=${2//"$DSTRAIN_BUILD_DIR"/BUILD}
  {
    printf '%s\n' "$1" "${unit//"$REPO"/REPO}"
    included_files "$3" | xargs -d '\n' sha256sum
  } | sha256sum | cut -d ' ' -f 1
}

# precompile_torch FILE: ATen's headers are two thirds of a unit's time. Without the compiler of clang-tidy's own
# release, which alone can make a header that it reads, each unit parses them itself.
precompile_torch() {
  local compiler=${CLANG_TIDY/clang-tidy/clang++} command
  has_command "$compiler" || return 0
  command=$(tidy_units "${DSTRAIN_BUILD_DIR#"$REPO"/}/torch_pch.cpp" | jq -r '.command | sub("^[^ ]+"; "") | sub(" -c .*"; "")')
  [[ -n $command ]] || return 0
  xargs "$compiler" -w -fpch-instantiate-templates -x c++-header -o "$1" \
    "$DSTRAIN_BUILD_DIR/CMakeFiles/dstrain_torch_pch.dir/cmake_pch.hxx" <<<"$command" || rm -f "$1"
}

# tidy_one FOLDER: checks the unit whose compile command is there, and records a pass under the folder's name.
tidy_one() {
  local source began=$SECONDS
  source=$(jq -r '.[0].file' "$1/compile_commands.json")
  # clang's own omp.h is in a package that conflicts with other releases', so it reads the compiler's. Older
  # releases do not know the form of the malloc attribute that GCC's uses.
  ln -s "$(c++ -print-file-name=include/omp.h)" "$1/omp.h"
  local openmp=("--extra-arg=-idirafter$1" '--extra-arg=-D__malloc__(...)=__malloc__')
  local header=()
  [[ ! -f $1/torch.pch ]] || header=(--extra-arg=-include-pch "--extra-arg=$1/torch.pch")
  if "$CLANG_TIDY" --quiet -p "$1" "${openmp[@]}" "${header[@]}" "$source" >"$1/log" 2>&1; then
    touch "$TIDY_CACHE/${1##*/}"
    say "  ${source#"$REPO"/}: $((SECONDS - began)) s"
  else
    say "  ${source#"$REPO"/}: failed"$'\n'"$(grep -v ' warnings\? generated\.$' "$1/log")"
    return 1
  fi
}

# run_clang_tidy SOURCE..., relative to the repository, which is the working directory.
run_clang_tidy() (
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  mkdir -p "$TIDY_CACHE"
  find "$TIDY_CACHE" -type f -mtime +30 -delete
  common=$(tidy_common_inputs) && tidy_units "$@" >"$scratch/units" || exit 1

  stale=() torch_units=0
  declare -A built=()
  while read -r unit; do
    source=$(jq -r .file <<<"$unit")
    source=${source#"$REPO"/}
    built[$source]=1
    key=$(tidy_key "$common" "$unit" "$source") || exit 1
    if [[ -f $TIDY_CACHE/$key ]]; then
      touch "$TIDY_CACHE/$key"
    else
      mkdir "$scratch/$key"
      jq '[del(.uses_torch)]' <<<"$unit" >"$scratch/$key/compile_commands.json"
      if [[ $unit == *'"uses_torch":true'* ]]; then
        ln -s ../torch.pch "$scratch/$key/torch.pch"
        torch_units=$((torch_units + 1))
      fi
      stale+=("$scratch/$key")
    fi
  done <"$scratch/units"
  for source; do
    [[ -n ${built[$source]:-} ]] || warn "$source is not in this build, so clang-tidy cannot check it"
  done
  ((${#built[@]} > 0)) || die "$DSTRAIN_BUILD_DIR builds none of these files"

  say "  ${#stale[@]} of $(wc -l <"$scratch/units") translation units changed"
  ((${#stale[@]} > 0)) || exit 0
  ((torch_units < 3)) || precompile_torch "$scratch/torch.pch"
  export -f tidy_one say
  export CLANG_TIDY TIDY_CACHE REPO
  # shellcheck disable=SC2016  # The inner shell expands it.
  printf '%s\0' "${stale[@]}" | xargs -0 -n 1 -P "$(parallel_jobs)" bash -c 'tidy_one "$1"' tidy
)
