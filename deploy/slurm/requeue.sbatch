#!/bin/bash
# Stops a job that hangs and starts it again: sbatch requeue.sbatch examples/train.py [ARGUMENTS]
# The script must resume from its latest checkpoint. Afterwards: trainstat status records/JOB_ID
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# On a file system that all nodes share. Through it they judge the job together, and stop together.
export RECORD=${RECORDS:-$PWD/records}/$SLURM_JOB_ID
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# This runs on the culprit's node.
export NOTE_BAD_NODE='
  if grep -q "\"reason\":\"gpu_fault\""; then touch "$RECORD/$SLURMD_NODENAME.bad"; fi'
bad_nodes() { (shopt -s nullglob && basename -a -s .bad "" "$RECORD"/*.bad | xargs | tr ' ' ,); }
known_bad=$(bad_nodes)

# Not --kill-on-bad-exit, which would kill the nodes that are still saving their stacks.
status=0
srun --wait=90 bash -c '
  exec trainstat run --record="$RECORD" --stop-on=hang --on-finding="$NOTE_BAD_NODE" -- \
    torchrun --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" \
    --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" "$@"
' torchrun "$@" || status=$?

bad=$(bad_nodes)
if [[ $status == 75 || $bad != "$known_bad" ]] && ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-3})); then
  trap '' TERM  # a requeue ends this script, and only a job that waits can be changed
  excluded=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x)
  scontrol requeue "$SLURM_JOB_ID"
  if [[ $bad ]]; then
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${excluded:+$excluded,}$bad"
  fi
fi
exit $status
