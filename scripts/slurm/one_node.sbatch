#!/bin/bash
# Trains on one node, with one rank for each GPU, until the run is complete:
#
#   sbatch [SBATCH OPTION...] one_node.sbatch --config FILE [DSTRAIN OPTION...]
#
# Options given to sbatch override the ones below. Set DSTRAIN_LAUNCHER=mpirun where srun has no PMIx.
#
#SBATCH --job-name=dstrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules here.

# SLURM runs a copy of this file, so dstrain-slurm is looked for beside the original, and then on PATH.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | head -n 1)
PATH=$(dirname "${original%%.sbatch*}"):$PATH exec dstrain-slurm "$@"
