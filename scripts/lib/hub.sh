# shellcheck shell=bash
# Fetches a model from the Hugging Face hub into its standard cache:
#
#   models--ORG--NAME/blobs/CHECKSUM             a file's content
#   models--ORG--NAME/snapshots/COMMIT/FILE      a link to it
#   models--ORG--NAME/refs/main                  the commit, written last, so that half a model is never found

TOKENIZER_FILES=(vocab.txt vocab.json merges.txt tokenizer.json tokenizer_config.json special_tokens_map.json
  added_tokens.json tokenizer.model chat_template.jinja chat_template.json generation_config.json)

expand_home() { printf '%s\n' "${1/#\~\//$HOME/}"; }
hub_home() { expand_home "${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"; }
hub_cache() { expand_home "${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-$(hub_home)/hub}}"; }

# header_value NAME HEADERS: without the quotes and the W/ of an ETag. A proxy's own reply comes first.
header_value() { sed -n "s/^$1: *\(W\/\)\?\"\?\([^\"]*\)\"\?\$/\2/Ip" <<<"$2" | tail -n 1; }

# Prints the headers of the reply to a HEAD request, and then its status.
head_request() {
  local reply status attempt
  for ((attempt = 1; ; attempt++)); do
    status=0
    reply=$(request "$1" --head --silent --show-error --write-out '%{http_code}' | tr -d '\r') || status=$?
    if ! is_worth_retrying "$status" "${reply##*$'\n'}" || ! pause_after "$attempt" "$reply"; then break; fi
  done
  ((status == 0)) || die "could not reach $1; name another source with --mirror URL"
  printf '%s\n' "$reply"
}

# Sets `sum` to a file's checksum, or fails if the model has no such file. The first answer turns `revision` from
# main into a commit, so that all files come from one.
look_up() {
  local url=$endpoint/$model/resolve/$revision/$1 reply http location _
  for _ in 1 2 3 4 5; do
    reply=$(head_request "$url") || exit
    http=${reply##*$'\n'}
    sum=$(header_value x-linked-etag "$reply")
    # A redirect with a checksum leads to the content. One without leads to the model's new name.
    [[ $http == 3* && -z $sum ]] || break
    location=$(header_value location "$reply")
    [[ $location != /* ]] || location=$(cut -d / -f 1-3 <<<"$url")$location
    [[ $location == http*://* ]] || die "$url redirects to '$location', which is not a web address"
    url=$location
  done
  case $http in
    200) [[ -n $sum ]] || sum=$(header_value etag "$reply") ;;
    3*) ;;
    404) return 1 ;;
    401 | 403) refuse "$url answered HTTP $http; check the name, and set HF_TOKEN if the model is private or gated" ;;
    *) die "$url answered HTTP $http; try again later, or name another source with --mirror URL" ;;
  esac
  [[ $revision != main ]] || revision=$(header_value x-repo-commit "$reply")
  [[ $revision =~ ^[0-9a-f]{40}$ && $sum =~ ^[0-9a-f]{40}([0-9a-f]{24})?$ ]] ||
    die "$endpoint gave no commit or no checksum for $1, so it cannot be verified; use a mirror of the hub's" \
      "interface, or --mirror '' for the hub itself"
}

# Where the model's files are found by name.
model_folder() { printf '%s\n' "${plain_folder:-$repository/snapshots/$revision}"; }

has_vocabulary() { [[ -f $1/tokenizer.json || -f $1/vocab.txt || -f $1/vocab.json ]]; }

# Fetches the file that `look_up` has just found.
store() {
  local url=$endpoint/$model/resolve/$revision/$1 file=$repository/blobs/$sum
  [[ -z $plain_folder ]] || file=$plain_folder/$1
  mkdir -p -- "${file%/*}" "$(model_folder)"
  if has_checksum "$file" "$sum"; then
    say "$1 is already there"
  else
    fetch "$url" "$file" "$sum"
  fi
  [[ -n $plain_folder ]] || ln -sfT "../../blobs/$sum" "$(model_folder)/$1"
}

store_weights() {
  local index=model.safetensors.index.json shards shard
  if look_up model.safetensors; then
    store model.safetensors
    return
  fi
  look_up $index || refuse "$model has no safetensors weights, and dstrain does not read pytorch_model.bin;" \
    "fetch its files into a folder with Hugging Face's tools, and convert them with: $REPO/scripts/convert_bin.py FOLDER"
  store $index
  shards=$(grep -o '"[^"]*\.safetensors"' "$(model_folder)/$index" | tr -d '"' | sort -u) ||
    die "the $index of $model lists no shards"
  while read -r shard; do
    [[ $shard =~ ^[[:alnum:]_][[:alnum:]_.-]*$ ]] || die "the $index of $model lists a shard outside its folder"
    look_up "$shard" || die "the $index of $model lists $shard, which $endpoint does not have"
    store "$shard"
  done <<<"$shards"
}

# download_from_hub model|tokenizer NAME FOLDER MIRROR: the last two may be empty.
# The functions above share these variables.
download_from_hub() {
  local kind=$1 model=$2 plain_folder=${3:+$(realpath -ms -- "$3")} revision=main endpoint repository sum file
  [[ $model =~ ^([[:alnum:]_][[:alnum:]_.-]*/)?[[:alnum:]_][[:alnum:]_.-]*$ && $model != *--* && $model != *..* ]] ||
    refuse "'$model' is not a hub name, such as google-bert/bert-large-uncased"
  TOKEN_SCOPE=${HF_ENDPOINT:-https://huggingface.co}
  TOKEN_SCOPE=${TOKEN_SCOPE%/}
  TOKEN=${HF_TOKEN:-$(cat "${HF_TOKEN_PATH:-$(hub_home)/token}" 2>/dev/null || true)}
  TOKEN=${TOKEN//[[:space:]]/}
  endpoint=${4:-$TOKEN_SCOPE}
  repository=$(hub_cache)/models--${model/\//--}

  local configured=true
  look_up config.json || configured=false
  $configured || [[ $kind == tokenizer ]] || refuse "$endpoint has no model $model with a config.json; check the name"
  lock_folder "${plain_folder:-$repository}"
  if $configured; then store config.json; fi
  for file in "${TOKENIZER_FILES[@]}" preprocessor_config.json; do
    if look_up "$file"; then store "$file"; fi
  done
  if [[ $kind == model ]]; then
    store_weights
  elif ! has_vocabulary "$(model_folder)"; then
    refuse "$endpoint has no model $model with a tokenizer.json, vocab.txt or vocab.json; check the name"
  fi

  if [[ -z $plain_folder ]]; then
    mkdir -p -- "$repository/refs"
    printf %s "$revision" >"$repository/main.incomplete"
    mv -fT -- "$repository/main.incomplete" "$repository/refs/main"
  fi
  model_folder
}
