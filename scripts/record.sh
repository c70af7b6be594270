#!/bin/sh
# Go from an empty machine to a packed three-seed record. Run it again to go on after a break.
#   scripts/record.sh RECORD_DIR [--setting VALUE ...]
# The settings go to train_gpt.py. These variables change the other steps:
#   WORK (work)          the folder for the corpus, the tokenizer, the shards and the runs
#   CORPUS               your own text; by default the challenge's 48 GB of documents are fetched
#   VAL_DOCS             the first documents, as the validation split; by default bese chooses
#   TOKENIZER_FLAGS      the flags of `bese train`
#   MAX_TOKENS (5G)      the training tokens to export; ten minutes on 8 H100s read about 4G
#   SEEDS (1 2 3), NPROC (every GPU), AUTHOR (git's user.name)
# shellcheck disable=SC2086
set -eu
refuse() {
    echo "error: $*" >&2
    exit 2
}
if [ $# -eq 0 ] || [ "${1#-}" != "$1" ]; then
    echo "usage: $0 RECORD_DIR [--setting VALUE ...]" >&2
    exit 2
fi
record=$1
shift
root=$(dirname "$0")/..
python=python3
if [ -x "$root/.venv/bin/python" ]; then python=$root/.venv/bin/python; fi
export PYTHON="${PYTHON:-$python}"
bese() { "$PYTHON" -m bese "$@"; }
work=${WORK:-work}
corpus=${CORPUS:-$work/data/docs_selected.jsonl}
split=${VAL_DOCS:+--val-docs $VAL_DOCS}
flags=${TOKENIZER_FLAGS:---vocab-size 8192 --split tekken --transform case}
max_tokens=${MAX_TOKENS:-5G}
seeds=${SEEDS:-1 2 3}
author=${AUTHOR:-$(git config user.name || true)}
unset SEEDS MAX_TOKENS # The trainer could take them for misspelled settings.

# A step is skipped if its result ($1) exists, but only if that was made with the same flags ($3).
is_finished() {
    if [ ! -f "$1" ]; then
        printf '%s\n' "$3" > "$work/$2.flags"
        return 1
    fi
    [ "$(cat "$work/$2.flags")" = "$3" ] ||
        refuse "$1 was made with other flags (see $2.flags). Remove it, or set another WORK."
}

# Whatever could fail after hours is tried first.
[ -n "$author" ] || refuse "the record needs an author. Set AUTHOR, or git's user.name."
[ -z "$(ls -A "$record" 2> /dev/null)" ] || refuse "$record: it is there already. Name a new folder."
{ mkdir -p "$work" "$(dirname "$record")" && [ -w "$work" ] && [ -w "$(dirname "$record")" ]; } ||
    refuse "cannot write to $work or $record. Name other folders."
[ "$(printf '%s\n' $seeds | grep -xE '0|[1-9][0-9]{0,8}' | sort -u | wc -l)" -eq "$(echo $seeds | wc -w)" ] ||
    refuse "SEEDS is '$seeds'. Give different whole numbers, such as '1 2 3'."
if [ ! -f "$work/shards/manifest.json" ]; then # Later on, each run rehearses by itself.
    vocab_size=$(echo "$flags" | sed -nE 's/.*--vocab-size[= ]+([0-9]+).*/\1/p')
    "$root/scripts/run_gpt.sh" --rehearse --preset record ${vocab_size:+--vocab-size $vocab_size} "$@"
fi
if [ -z "${CORPUS:-}" ] && [ ! -f "$corpus" ]; then
    # The corpus takes 49 GB, and the default shards 10.
    gigabytes=$((($(df -Pk "$work" | awk 'NR == 2 { print $4 }') + $(du -sk "$work" | cut -f1)) / 976562))
    [ "$gigabytes" -ge 60 ] || refuse "$work has room for $gigabytes GB, and needs 60. Set another WORK."
    trial=$(mktemp -d)
    trap 'rm -rf "$trial"' EXIT
    cat "$root"/docs/*.md "$root"/bese/*/*.py > "$trial/text.txt"
    {
        bese train "$trial/text.txt" $flags -o "$trial/tokenizer.json" &&
            bese export "$trial/text.txt" --tokenizer "$trial/tokenizer.json" --max-tokens "$max_tokens" \
                -o "$trial/shards"
    } > "$trial/log" 2>&1 || refuse "TOKENIZER_FLAGS or MAX_TOKENS fail on a small text: $(tail -n 1 "$trial/log")"
fi

if [ -z "${CORPUS:-}" ]; then bese fetch fineweb -o "$work/data"; fi
if ! is_finished "$work/tokenizer.json" tokenizer "${VAL_DOCS:-50000} $flags"; then
    bese train "$corpus" $split $flags -o "$work/tokenizer.json"
fi
bese export "$corpus" $split --tokenizer "$work/tokenizer.json" --max-tokens "$max_tokens" -o "$work/shards"
bese verify "$work/shards" --corpus "$corpus"

for seed in $seeds; do
    if ! is_finished "$work/seed$seed/run.json" "seed$seed" "$*"; then
        "$root/scripts/run_gpt.sh" "$work/shards" --preset record --seed "$seed" \
            --out-dir "$work/seed$seed" --overwrite 1 "$@"
    fi
    # A run that breaks a cap on time or size stops the script before the next seed is paid for.
    bese record pack "$work/seed$seed" --author "$author" -o "$record" --dry-run
done

set --
for seed in $seeds; do set -- "$@" "$work/seed$seed"; done
bese record pack "$@" --corpus "$corpus" --author "$author" -o "$record"
