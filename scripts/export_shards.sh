#!/bin/sh
# Train a tokenizer on a corpus, export its shards, and verify them. Run it again after an interruption.
#   scripts/export_shards.sh CORPUS SHARD_DIR [flags for bese train ...]
# VAL_DOCS sets the number of validation documents. With no flags, the tokenizer is the one that we recommend.
set -eu
if [ $# -lt 2 ]; then
    echo "usage: $0 CORPUS SHARD_DIR [flags for bese train ...]" >&2
    exit 2
fi
corpus=$1 shards=${2%/}
shift 2
[ $# -gt 0 ] || set -- --split tekken --transform case
PATH=$(dirname "$0")/../.venv/bin:$PATH

bese train "$corpus" -o "$shards.tokenizer.json" ${VAL_DOCS:+--val-docs "$VAL_DOCS"} "$@"

# All three steps must read and split the corpus alike, so keep those flags and drop the tokenizer's.
for argument in "$@"; do
    shift
    case $argument in
    --[a-z]* | -[a-z]) flag=${argument%%=*} ;; # Any other argument is the value of the last flag.
    esac
    case ${flag:-} in
    --val-docs | --val-corpus | --format | --text-field | --on-error | --encoding | --newlines | --txt-documents | \
        --separator | --source-tokenizer) set -- "$@" "$argument" ;;
    esac
done
bese export "$corpus" --tokenizer "$shards.tokenizer.json" -o "$shards" ${VAL_DOCS:+--val-docs "$VAL_DOCS"} "$@"
bese verify "$shards" --corpus "$corpus" "$@"
