#!/bin/sh
# Train on every visible GPU, or on the CPU if there is none. NPROC sets the number of ranks.
#   scripts/run_gpt.sh SHARD_DIR [--setting VALUE ...]
#   scripts/run_gpt.sh --rehearse [--setting VALUE ...]    checks the machine and every stage; needs no shards
set -eu
if [ $# -eq 0 ]; then
    echo "usage: $0 SHARD_DIR|--rehearse [--setting VALUE ...]" >&2
    exit 2
fi
if [ "$1" != --rehearse ]; then
    export DATA_PATH="$1"
    shift
fi
root=$(dirname "$0")/..
python=python3
if [ -x "$root/.venv/bin/python" ]; then python=$root/.venv/bin/python; fi
python=${PYTHON:-$python}
ranks=${NPROC:-$("$python" -c 'import torch; print(torch.cuda.device_count())')}

if [ "$ranks" -le 1 ]; then
    exec "$python" "$root/train_gpt.py" "$@"
fi
# After --, torchrun leaves the flags to the script.
exec "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc_per_node="$ranks" \
    -- "$root/train_gpt.py" "$@"
