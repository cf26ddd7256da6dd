#!/bin/bash
# Trains on several nodes, with one rank for each GPU, until the run is complete:
#
#   sbatch [SBATCH OPTION...] many_nodes.sbatch --config FILE [DSTRAIN OPTION...]
#
# Options given to sbatch override the ones below. Set DSTRAIN_LAUNCHER=mpirun where srun has no PMIx.
# The program, the data and its cache must be on a file system that all the nodes share. Saves are quickest if
# train.output_dir is too.
#
#SBATCH --job-name=dstrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules here. Where nodes have several networks, name the fast one, as with NCCL_SOCKET_IFNAME or NCCL_IB_HCA.

# SLURM runs a copy of this file, so dstrain-slurm is looked for beside the original, and then on PATH.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p' | head -n 1)
PATH=$(dirname "${original%%.sbatch*}"):$PATH exec dstrain-slurm "$@"
