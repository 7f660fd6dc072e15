#!/usr/bin/env bash
# hosts.sh COMMAND... runs COMMAND as a job on several hosts. It takes root.
#
#   HOST_RANKS     how many ranks each host has: "2 2"
#   HOST_LAUNCHER  mpirun, torchrun or srun, or the path of another MPI's mpiexec. Under torchrun
#                  COMMAND starts with a Python. With sbatch it is a batch script and its arguments.
#   HOST_RATE      the speed of each host's link, each way: "1gbit", or one for each host, with "-"
#                  for no limit
#   HOST_DELAY     milliseconds that every packet takes between two hosts
#   HOST_DOCKER    if set, every host has an idle docker0, listed before its real interface
#
# The hosts are network namespaces that only reach each other, and that vanish with the job. Host N
# is named hostN, and its interface "wire" has the address 10.9.0.N. As on Debian, its own name
# resolves to loopback.
set -euo pipefail
self=$(realpath "$0")
read -ra ranks <<<"${HOST_RANKS:-2 2}"
read -ra rates <<<"${HOST_RATE:--}"
hosts=${#ranks[@]}

# Only the first host is this process's own namespace.
ip_of() { if (($1 == 1)); then "${@:2}"; else "$2" -n "host$1" "${@:3}"; fi; }

write_hosts_file() {
  echo "127.0.0.1 localhost"
  for ((other = 1; other <= hosts; ++other)); do
    if ((other == $1)); then echo "127.0.1.1 host$other"; else echo "10.9.0.$other host$other"; fi
  done
}

limit() {
  [[ $1 == - ]] || "${@:2}" root tbf rate "$1" burst 256kb latency 100ms
}

# cable NAMESPACE NAME NAMESPACE NAME MILLISECONDS. The first host's is that of process 1.
cable() {
  if [[ -z ${HOST_DELAY-} ]]; then
    ip link add near type veth peer name far
  else
    read -r < <(python3 "$(dirname "$self")/delay.py" "$5" near far)
  fi
  ip link set near netns "$1" name "$2"
  ip link set far netns "$3" name "$4"
}

connect_by_switch() {
  local half
  half=$(awk "BEGIN { print ${HOST_DELAY:-0} / 2 }")
  ip netns add switch
  ip -n switch link add name switch up type bridge
  for ((host = 1; host <= hosts; ++host)); do
    cable "$( ((host == 1)) && echo 1 || echo "host$host")" wire switch "port$host" "$half"
    ip -n switch link set "port$host" master switch up
    limit "${rates[host - 1]-${rates[0]}}" tc -n switch qdisc add dev "port$host"
  done
}

make_hosts() {
  mount -t tmpfs none /run
  echo 'hosts: files' >/run/nsswitch.conf
  mount --bind /run/nsswitch.conf /etc/nsswitch.conf
  for ((host = 1; host <= hosts; ++host)); do
    write_hosts_file $host >"/run/hosts$host"
    ((host == 1)) || ip netns add "host$host"
    [[ -n ${HOST_DOCKER-} ]] || continue
    ip_of $host ip link add name docker0 up type bridge
    ip_of $host ip address add 172.17.0.1/16 dev docker0
  done
  mount --bind /run/hosts1 /etc/hosts
  hostname host1
  if ((hosts == 2)); then cable 1 wire host2 wire "${HOST_DELAY-}"; else connect_by_switch; fi
  for ((host = 1; host <= hosts; ++host)); do
    ip_of $host ip address add "10.9.0.$host/24" dev wire
    ip_of $host ip link set wire up
    ip_of $host ip link set lo up
    limit "${rates[host - 1]-${rates[0]}}" ip_of $host tc qdisc add dev wire
  done
}

# As mpirun takes them: "host1:2,host2:2".
host_list() {
  local list=host1:${ranks[0]}
  for ((host = 2; host <= hosts; ++host)); do list+=,host$host:${ranks[host - 1]}; done
  echo "$list"
}

run_torchrun() {
  local agents=()
  for ((host = 1; host <= hosts; ++host)); do
    local words=("$1" -m torch.distributed.run --nnodes "$hosts" --master-addr 10.9.0.1
      --node-rank $((host - 1)) --nproc-per-node "${ranks[host - 1]}" "${@:2}")
    "$self" on "host$host" "exec ${words[*]@Q}" &
    agents+=($!)
  done
  for agent in "${agents[@]}"; do wait "$agent"; done
}

case ${1-} in
  on)  # in place of ssh
    enter=(ip netns exec "$2")
    [[ $2 != host1 ]] || enter=()
    exec "${enter[@]}" unshare --uts --mount bash -c \
      "hostname $2; mount --bind /run/hosts${2#host} /etc/hosts; ${*:3}"
    ;;
  inside)
    shift
    make_hosts
    unset GLOO_SOCKET_IFNAME
    # The launcher's own traffic is not what is tested.
    export OMPI_MCA_oob_tcp_if_include=wire PRTE_MCA_prte_if_include=wire
    printf '#!/bin/sh\nexec %q on "$@"\n' "$self" >/run/rsh
    chmod +x /run/rsh
    launcher=${HOST_LAUNCHER:-mpirun}
    if [[ $launcher == torchrun ]]; then
      run_torchrun "$@"
    elif [[ $launcher == srun || $launcher == sbatch ]]; then
      # shellcheck source=tests/support/slurm.sh
      source "$(dirname "$self")/slurm.sh"
      "run_$launcher" "$@"
    elif [[ $("$launcher" --version) == HYDRA* ]]; then
      "$launcher" -launcher rsh -launcher-exec /run/rsh -localhost 10.9.0.1 \
        -hosts "$(host_list)" "$@"
    else
      OMPI_MCA_btl=self,vader,tcp "$launcher" --mca plm_rsh_agent /run/rsh --mca plm_rsh_no_tree_spawn 1 \
        --host "$(host_list)" --bind-to none "$@"
    fi
    ;;
  *)
    # Whatever the job leaves running ends with the namespace of its processes.
    exec unshare --net --mount --uts --pid --mount-proc --kill-child "$self" inside "$@"
    ;;
esac
