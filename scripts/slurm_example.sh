#!/usr/bin/env bash
# One fold on two machines. Submit it with the environment active and nnU-Net's three folders on shared storage:
#   sbatch scripts/slurm_example.sh 17 3d_fullres 0 -tr nnUNetTrainerWMCG_L
# Nodes times GPUs may not exceed the batch size. A job that is preempted or near its time limit resumes by itself.
#SBATCH --job-name=wmcg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

job_id=$SLURM_JOB_ID
if [[ -v SLURM_ARRAY_TASK_ID ]]; then
    # One task of an array has the array's own id, which would address every task.
    job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# By default, torchrun kills the trainer 30 s after SIGTERM, even during a save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    -m wmcg_nnunet train "$@" &
srun_pid=$!

save_and_requeue() {
    # srun answers SIGTERM with SIGKILL, and a requeue sends it SIGTERM. scancel signals the step's tasks instead.
    scancel --signal=TERM "$job_id" || true
    if wait "$srun_pid"; then
        exit 0 # the fold finished first
    fi
    scontrol requeue "$job_id"
}
trap save_and_requeue USR1
wait "$srun_pid"
