#!/bin/sh
# Train a tokenizer on a corpus, export its shards, and verify them. Run it again after an interruption.
#   scripts/export_shards.sh CORPUS SHARD_DIR [flags for bese train ...]
# VAL_DOCS sets the number of validation documents. The default tokenizer is bese-lossless with 288 ids.
set -eu
if [ $# -lt 2 ]; then
    echo "usage: $0 CORPUS SHARD_DIR [flags for bese train ...]" >&2
    exit 2
fi
corpus=$1 shards=${2%/}
shift 2
[ $# -gt 0 ] || set -- --alphabet bese-lossless
PATH=$(dirname "$0")/../.venv/bin:$PATH

bese train "$corpus" -o "$shards.tokenizer.json" ${VAL_DOCS:+--val-docs "$VAL_DOCS"} "$@"
bese export "$corpus" --tokenizer "$shards.tokenizer.json" -o "$shards" ${VAL_DOCS:+--val-docs "$VAL_DOCS"}
bese verify "$shards" --corpus "$corpus"
