# shellcheck shell=bash disable=SC2154  # hosts.sh sources it, and sets the variables
# A Slurm cluster on those hosts, with all its files under their private /run.

start_slurm() {
  mkdir -p /run/slurm/state
  head -c 128 /dev/urandom >/run/slurm/munge.key
  chmod 400 /run/slurm/munge.key
  chmod 755 /run /run/slurm
  munged --foreground --force --key-file /run/slurm/munge.key --socket /run/slurm/munge.socket \
    --pid-file /run/slurm/munge.pid --seed-file /run/slurm/munge.seed 2>/run/slurm/munge.log &

  export SLURM_CONF=/run/slurm/slurm.conf
  echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf  # or slurmd looks for a cgroup file system
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=host1(10.9.0.1)
AuthInfo=socket=/run/slurm/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
StateSaveLocation=/run/slurm/state
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/%n.pid
SlurmdSpoolDir=/run/slurm/%n
NodeName=host[1-$hosts] NodeAddr=10.9.0.[1-$hosts] CPUs=64
PartitionName=all Nodes=ALL Default=YES
END
  await test -S /run/slurm/munge.socket
  slurmctld -D 2>/run/slurm/slurmctld.log &
  for ((host = 1; host <= hosts; ++host)); do
    "$self" on "host$host" "exec slurmd -D -N host$host" 2>"/run/slurm/host$host.log" &
  done
  await all_idle
}

all_idle() { [[ $(sinfo --noheader --format '%t %D') == "idle $hosts" ]]; }

await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    if ((SECONDS > deadline)); then
      tail /run/slurm/*.log >&2
      exit 1
    fi
    sleep 0.1
  done
}

# Every host gets as many ranks as the first.
run_srun() {
  start_slurm
  srun --nodes "$hosts" --ntasks $((hosts * ranks[0])) "$@"
}

run_sbatch() {
  start_slurm
  local job
  job=$(sbatch --parsable --output /run/slurm/job.out "$@")
  # sbatch --wait looks too seldom. Whoever runs this has a deadline.
  while [[ -n $(squeue --noheader) ]]; do sleep 0.3; done
  cat /run/slurm/job.out
  [[ $(scontrol show job "$job") == *JobState=COMPLETED* ]]
}
