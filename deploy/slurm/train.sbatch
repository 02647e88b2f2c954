#!/bin/bash
# Whole nodes, scraped by Prometheus: sbatch train.sbatch examples/train.py [ARGUMENTS]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# --exclusive gives the job all of a node's CPUs and GPUs, but not its memory.
#SBATCH --mem=0
# Or a requeue would erase the output that says why the first attempt ended.
#SBATCH --open-mode=append
set -euo pipefail

# The run is the job's id unless you set TRAINSTAT_RUN.
export TRAINSTAT_HOST=${TRAINSTAT_HOST:-0.0.0.0}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# Slurm kills the node's endpoint with the step, so the step stays for two more scrapes, which see
# how the ranks ended. Set SCRAPE_WAIT=0 where `trainstat serve` runs as a service.
srun --kill-on-bad-exit=1 bash -c '
  trainstat run --rank-offset="$((SLURM_NODEID * SLURM_GPUS_ON_NODE))" -- \
    torchrun --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" \
    --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" "$@"
  status=$?
  sleep "${SCRAPE_WAIT:-35}"
  exit $status
' torchrun "$@"
