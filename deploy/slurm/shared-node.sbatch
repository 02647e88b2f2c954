#!/bin/bash
# Nodes that several users share, where one port cannot serve them all. Each rank pushes instead:
#   export OTEL_EXPORTER_OTLP_ENDPOINT=http://COLLECTOR:4318
#   sbatch shared-node.sbatch examples/train.py [ARGUMENTS]
#SBATCH --nodes=1
# A task for each GPU. Lightning refuses --ntasks, and --gpus-per-task hides the GPUs from each other.
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
# Or a requeue would erase the output that says why the first attempt ended.
#SBATCH --open-mode=append
set -euo pipefail

export OTEL_EXPORTER_OTLP_ENDPOINT=${OTEL_EXPORTER_OTLP_ENDPOINT:?set it to the URL of your collector}
export TRAINSTAT_SERVE=off

# What torchrun would tell the ranks. The port differs from that of other jobs on the node.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((24000 + SLURM_JOB_ID % 8000))}

# The run is the job's id unless you set TRAINSTAT_RUN.
srun --kill-on-bad-exit=1 bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
  exec trainstat run -- python "$@"
' python "$@"
