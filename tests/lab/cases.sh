#!/bin/bash
# Sourced inside the lab by each worker of `differential`, which has a partition and a directory of its own.
export SBATCH_PARTITION=$SLURM_PARTITION SALLOC_PARTITION=$SLURM_PARTITION

# Waits until the partition is empty.
settle() {
  for _ in {1..500}; do
    [[ $(squeue -h -p "$SLURM_PARTITION") ]] || return 0
    sleep 0.04
  done
}

# batch FLAG... SCRIPT: runs a batch job to its end. `sbatch --wait` would poll only every few seconds.
batch() {
  local job tick
  rm -f out status
  job=$(sbatch --parsable -o out "${@:1:$#-1}" --wrap "${*: -1}; echo \$? >status") || return
  for tick in {1..1000}; do
    [[ -s status ]] && { cat out; return "$(<status)"; }
    ((tick % 130)) || [[ $(squeue -h -j "$job" -t R,CG) || -s status ]] || break
    sleep 0.03
  done
  cat out
  return 124
}

# For a task: submits a job, which starts when the task's own has ended.
submit() { sbatch -Q -o /dev/null "$@"; }
export -f submit

# try CASE NAME COMMAND
try() {
  local status
  echo "@@ $1 $2"
  rm -f report.*
  eval "$3" >output 2>&1 </dev/null
  status=$?
  cat output
  # A task that was meant to die is no failure.
  [[ -e report.died ]] && ((status == 1)) && status=0
  ((status == 0)) || scancel -p "$SLURM_PARTITION"
  settle
  cat report.* 2>/dev/null
  echo "@@ status $status"
  return $status
}

# Whether slurmctld refused the last job that was tried.
was_refused() { grep -q 'Requested node configuration is not available' output; }
