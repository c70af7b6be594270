#!/bin/sh
# Go from an empty machine to a packed three-seed record. Run it again to go on after a break.
#   scripts/record.sh RECORD_DIR [--setting VALUE ...]
# The settings go to train_gpt.py. These variables change the other steps:
#   WORK (work)          the folder for the corpus, the tokenizer, the shards and the runs
#   CORPUS               your own text; by default the challenge's 48 GB of documents are fetched
#   VAL_DOCS (50000)     the first documents, which are the validation split
#   TOKENIZER_FLAGS      the flags of `bese train`
#   MAX_TOKENS (5G)      the training tokens to export; ten minutes on 8 H100s read about 4G
#   SEEDS (1 2 3), NPROC (every GPU), AUTHOR (git's user.name)
set -eu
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
val_docs=${VAL_DOCS:-50000}
# Packing needs an author, so a missing one is reported now and not after the training.
author=${AUTHOR:-$(git config user.name || true)}
if [ -z "$author" ]; then
    echo "error: the record needs an author. Set AUTHOR, or git's user.name." >&2
    exit 2
fi

corpus=${CORPUS:-$work/data/docs_selected.jsonl}
flags=${TOKENIZER_FLAGS:---vocab-size 8192 --split cl100k --transform case}

# A step is skipped if its result ($1) exists, but only if that was made with the same flags ($3).
is_finished() {
    mkdir -p "$work"
    if [ ! -f "$1" ]; then
        printf '%s\n' "$3" > "$work/$2.flags"
        return 1
    elif [ "$(cat "$work/$2.flags")" != "$3" ]; then
        echo "error: $1 was made with other flags (see $2.flags). Remove it, or set another WORK." >&2
        exit 2
    fi
}

if [ -z "${CORPUS:-}" ]; then bese fetch fineweb -o "$work/data"; fi
if ! is_finished "$work/tokenizer.json" tokenizer "$val_docs $flags"; then
    # shellcheck disable=SC2086
    bese train "$corpus" --val-docs "$val_docs" $flags -o "$work/tokenizer.json"
fi
bese export "$corpus" --val-docs "$val_docs" --tokenizer "$work/tokenizer.json" \
    --max-tokens "${MAX_TOKENS:-5G}" -o "$work/shards"

seeds=${SEEDS:-1 2 3}
for seed in $seeds; do
    if ! is_finished "$work/seed$seed/run.json" "seed$seed" "$*"; then
        "$root/scripts/run_gpt.sh" "$work/shards" --preset record --seed "$seed" \
            --out-dir "$work/seed$seed" --overwrite 1 "$@"
    fi
done

set --
for seed in $seeds; do set -- "$@" "$work/seed$seed"; done
bese record pack "$@" --corpus "$corpus" --author "$author" -o "$record"
