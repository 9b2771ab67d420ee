#!/bin/bash
# From the project's folder, with its environment active:
#   sbatch [--nodes=2] scripts/slurm.sbatch +experiment=NAME data.path=...
#
# Before the time limit the run saves, and the job is requeued. On pre-emption it saves, and SLURM
# requeues it. Either way it finds its folder again by the job's id. After scancel it only saves.
#
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# On nodes with no network, this spares a wait for the Hub. Run prepare.py first.
# export HF_HUB_OFFLINE=1

trap : TERM # this script must outlive the signal, or SLURM would kill the ranks while they save
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python train.py "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    # In a job array, one task's job id stands for the whole array.
    job="${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}}"
    scontrol requeue "${job:-$SLURM_JOB_ID}"
fi
exit "$status"
