# shellcheck shell=bash
# Completion for dstrain. It asks the program for its commands, options and keys, once in each shell, so it cannot
# drift from them.

declare -gA _dstrain_answers=()

# Sets `answer` to what the program prints for these arguments. Inside a job step it must not join the job's ranks.
_dstrain_ask() {
  [[ -n ${_dstrain_answers[$*]:-} ]] || _dstrain_answers[$*]=$(
    env -u OMPI_COMM_WORLD_SIZE -u PMIX_RANK -u PMI_RANK -u SLURM_STEP_NUM_TASKS "$@" 2>/dev/null </dev/null
  )
  answer=${_dstrain_answers[$*]}
}

_dstrain_offer() { mapfile -t COMPREPLY < <(compgen -W "$1" -- "$current"); }

# Where nothing is offered, bash completes a file's name.
_dstrain() {
  local program=${1/#\~/$HOME} current=$2 previous=$3 answer word commands command='' help
  COMPREPLY=()
  if [[ $previous == --set ]]; then
    _dstrain_ask "$program" schema --markdown
    # shellcheck disable=SC2016  # The backquotes are Markdown's.
    _dstrain_offer "$(sed -n 's/^| `\([[:alnum:]_.]*\)` |.*/\1=/p' <<<"$answer")"
    compopt -o nospace 2>/dev/null
    return 0
  fi
  _dstrain_ask "$program" --help
  help=$answer
  commands=$(sed -n '/^Subcommands:/I,/^$/s/^  \([a-z][a-z-]*\).*/\1/p' <<<"$help")
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    if [[ -z $command && $'\n'$commands$'\n' == *$'\n'"$word"$'\n'* ]]; then command=$word; fi
  done
  if [[ -n $command ]]; then
    _dstrain_ask "$program" "$command" --help
    [[ $answer == *'Also takes'* ]] && help+=$'\n'$answer || help=$answer
  fi
  if [[ $current == -* ]]; then
    _dstrain_offer "$(grep -oE '^ {2,10}-[[:alnum:]_-]+(, *-[[:alnum:]_-]+)*' <<<"$help" | grep -oE -- '--[[:alnum:]_-]+' | sort -u)"
  elif [[ -z $command && $previous != -* && $previous != = && $current != = ]]; then
    _dstrain_offer "$commands"
  fi
}

complete -o default -F _dstrain dstrain
