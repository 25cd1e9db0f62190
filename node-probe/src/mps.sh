#!/bin/sh
# mps.sh DIRECTORY PID: makes the process a client of the MPS daemon in DIRECTORY, and starts that if it does not run.
# It runs as the user, inside the step, and CUDA_VISIBLE_DEVICES names the daemon's GPU. On a failure it prints the cause and the remedy.
#
# A keeper stays behind, and ends the daemon after its last client. Whoever changes the directory holds a lock on it (9),
# and the keeper holds one on the file `keeper` (8) for as long as it lives.
directory=$1 client=$2
control=nvidia-cuda-mps-control
# The slash tells the daemon and the keeper from the clients.
export CUDA_MPS_PIPE_DIRECTORY="$directory/" CUDA_MPS_LOG_DIRECTORY="${CUDA_MPS_LOG_DIRECTORY:-$directory}"
# These reach every process of a step, and are meant for its tasks. Slurm ends a step with SIGKILL.
trap '' HUP INT QUIT TERM USR1 USR2

fail() {
  echo "$1"
  exit 1
}

# A task, or a process that it has left running.
has_client() {
  for file in "$directory"/clients/*; do
    read -r stat <"/proc/${file##*/}/stat" && [ "${stat#*) Z }" = "$stat" ] && return
    rm -f "$file"
  done
  grep -qsxzF "CUDA_MPS_PIPE_DIRECTORY=$directory" /proc/[0-9]*/environ
}

keep() {
  while flock -u 9; do
    while has_client; do sleep 0.5; done
    flock 9
    has_client || break
  done
  echo quit | $control
  rm -rf "$directory"
}

has_server() {
  command -v nvidia-cuda-mps-server >/dev/null && return
  # A site's wrapper may have given the daemon another PATH.
  echo "start_server -uid $(id -u)" | $control && sleep 0.2 && [ "$(echo get_server_list | $control)" ]
}

command -v $control >/dev/null || fail "$control is not on PATH; load or install NVIDIA's MPS programs"
command -v flock >/dev/null || fail "flock is not on PATH; install util-linux"

# The directory may be removed while we wait for it.
tries=0
# shellcheck disable=SC3013
until mkdir -p "$directory" && command exec 9<"$directory" && { flock -w 10 9 || fail "another task has held its lock for 10 s; check the GPU with nvidia-smi"; } && [ "$directory" -ef /proc/self/fd/9 ]; do
  [ $((tries += 1)) -lt 20 ] || fail "$directory cannot be made; free some space in /tmp"
done 2>/dev/null
{ mkdir -p "$directory/clients" && touch "$directory/clients/$client" && command exec 8>"$directory/keeper"; } ||
  fail "$directory cannot be written; free some space in /tmp"

# A second start does no harm. A question would not do as a test, since the daemon drops one while it answers another.
$control -d </dev/null >"$directory/said" 2>&1 8>&- 9<&- || grep -q 'already running' "$directory/said" ||
  fail "$control -d fails: $(cat "$directory/said" "$CUDA_MPS_LOG_DIRECTORY/control.log" 2>/dev/null | tail -n 2); correct that"
flock -n 8 || exit 0
if ! has_server; then
  echo quit | $control
  fail "nvidia-cuda-mps-server is not on PATH; load or install NVIDIA's MPS programs"
fi
# For doctor, which checks that a container has the same /dev/shm.
stat -Lc %d /dev/shm >"$directory/shm"

# A step that ends takes its keepers with it, so each new one clears the directories that have none.
for old in "${directory%/*}"/*/; do
  flock -n "$old." flock -n "${old}keeper" rm -rf "$old"
done 2>/dev/null
keep </dev/null >/dev/null 2>&1 &
