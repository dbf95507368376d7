#!/bin/bash
# Trains a recipe on several nodes, with one rank per GPU. Its arguments are those of `dynsc train`:
#
#   sbatch --nodes 4 slurm/train.sbatch RECIPE --out /shared/runs/NAME
#
# After a preemption, a node failure or the time limit, Slurm runs it again, and the run resumes.
#
#SBATCH --job-name=dynsc
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

if [[ " $* " != *" --out"[\ =]* ]]; then
    echo "error: give --out DIR, a directory that all nodes share: a requeued job resumes from it" >&2
    exit 2
fi

ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?the job has no GPUs; set RANKS_PER_NODE}}
master_address=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
master_port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Slurm requeues a preempted job by itself, but not one that reaches its time limit.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# The single quotes defer SLURM_NODEID to each node.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$ranks_per_node" \
    --master-addr "$master_address" --master-port "$master_port" \
    -m dynsc_console train "$@" &

# bash runs a trap during `wait`, but not during a foreground command. The trap interrupts the wait.
step=$!
while kill -0 "$step" 2> /dev/null; do
    wait "$step" || true
done
wait "$step"
