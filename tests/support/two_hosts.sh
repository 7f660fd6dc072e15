#!/usr/bin/env bash
# two_hosts.sh COMMAND... runs COMMAND as a job on two hosts.
#
#   HOST_RANKS     how many ranks each has: "2 2"
#   HOST_LAUNCHER  mpirun, torchrun (COMMAND then starts with a Python), or the path of MPICH's mpiexec
#   HOST_RATE      the link's speed each way, such as 1gbit; without it there is no limit
#
# The hosts are network namespaces that only reach each other, and that vanish with the job. As on
# Debian, each host's own name resolves to loopback.
set -euo pipefail
self=$(realpath "$0")
read -r here there <<<"${HOST_RANKS:-2 2}"

case ${1-} in
  first)  # as the first host
    shift
    mount -t tmpfs none /run
    printf '127.0.0.1 localhost\n127.0.1.1 one two\n10.9.0.1 first\n10.9.0.2 second\n' >/run/hosts
    printf 'hosts: files\n' >/run/nsswitch.conf
    mount --bind /run/hosts /etc/hosts
    mount --bind /run/nsswitch.conf /etc/nsswitch.conf
    hostname one
    ip netns add two
    ip link add wire type veth peer name wire netns two
    for host in 1 2; do
      inside=()
      ((host == 1)) || inside=(-n two)
      ip "${inside[@]}" address add "10.9.0.$host/24" dev wire
      ip "${inside[@]}" link set wire up
      ip "${inside[@]}" link set lo up
      [[ -z ${HOST_RATE-} ]] ||
        tc "${inside[@]}" qdisc add dev wire root tbf rate "$HOST_RATE" burst 256kb latency 100ms
    done
    unset GLOO_SOCKET_IFNAME
    case ${HOST_LAUNCHER:-mpirun} in
      mpirun)
        export OMPI_MCA_oob_tcp_if_include=wire OMPI_MCA_btl=self,vader,tcp
        exec mpirun --mca plm_rsh_agent "$self second" --host "localhost:$here,10.9.0.2:$there" \
          --bind-to none "$@"
        ;;
      torchrun)
        torchrun=("$1" -m torch.distributed.run --nnodes 2 --master-addr 10.9.0.1)
        shift
        trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
        "$self" second two "exec ${torchrun[*]@Q} --node-rank 1 --nproc-per-node $there ${*@Q}" &
        other=$!
        "${torchrun[@]}" --node-rank 0 --nproc-per-node "$here" "$@" &
        wait $!
        wait $other
        ;;
      *)
        printf '#!/bin/sh\nexec %q second "$@"\n' "$self" >/run/rsh
        chmod +x /run/rsh
        exec "$HOST_LAUNCHER" -launcher rsh -launcher-exec /run/rsh -iface wire \
          -hosts "localhost:$here,second:$there" "$@"
        ;;
    esac
    ;;
  second)  # in place of ssh
    shift 2
    exec ip netns exec two unshare --uts bash -c "hostname two; $*"
    ;;
  *)
    exec unshare --net --mount --uts "$self" first "$@"
    ;;
esac
