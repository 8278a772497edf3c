#!/usr/bin/env bash
# Trains over the job's nodes, and goes back into the queue until the run has finished.
#
#   sbatch --nodes 2 --gpus-per-node 4 --cpus-per-task 32 --time 4:00:00 \
#       cluster/train.sbatch accelerate_configs/fsdp.yaml recipes/tfno.py --output runs/a
#
# Submit it with the Python environment active. A node gets one rank a GPU, or RANKS_PER_NODE.
# The signal comes 5 minutes before the time limit, which must be enough for two steps and a save.
#SBATCH --job-name=shardwise
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if (($# < 2)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "usage: sbatch [OPTIONS] cluster/train.sbatch BACKEND.yaml RECIPE.py [FLAGS]" >&2
  exit 2
fi
backend=$1
shift

# A requeued job keeps its number, and so finds this folder again.
output=runs/slurm-$SLURM_JOB_ID
previous=
for word; do
  [[ $previous == --output ]] && output=$word
  [[ $word == --output=* ]] && output=${word#--output=}
  previous=$word
done
output=${output/#\~\//$HOME/}
summary=$output/summary.json
written() { stat --format '%i %y' -- "$summary" 2> /dev/null; }
before=$(written)

# The launcher dies of a signal while its ranks are still saving, and Slurm kills what a task leaves behind.
# The pipe to cat stays open until the last rank has gone.
on_each_node='
  trap : TERM USR1
  set -o pipefail
  accelerate launch --machine_rank "$SLURM_NODEID" "$@" 2>&1 | (trap "" TERM USR1; exec cat)'

trap : TERM USR1
srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --kill-on-bad-exit=0 --wait=120 \
  bash -c "$on_each_node" shardwise \
  --config_file "$backend" \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes $((SLURM_JOB_NUM_NODES * ${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}})) \
  --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)" \
  --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  --deepspeed_multinode_launcher standard \
  "$@" --output "$output"
status=$?

# Launchers hide the ranks' exit status, so ask the summary, unless an earlier attempt wrote it.
# A job that was cancelled, or that Slurm is requeueing itself, is no longer RUNNING.
if [[ $(written) != "$before" ]] && grep -q '"status": "interrupted"' -- "$summary" &&
  [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  echo "The run is saved in $output. Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
