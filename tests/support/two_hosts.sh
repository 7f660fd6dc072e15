#!/usr/bin/env bash
# two_hosts.sh COMMAND... runs mpirun's COMMAND on two ranks of each of two hosts.
#
# The hosts are network namespaces that only reach each other, and that vanish with the job. As on
# Debian, each host's own name resolves to loopback.
set -euo pipefail
self=$(realpath "$0")

case ${1-} in
  first)  # as the first host
    shift
    mount -t tmpfs none /run
    printf '127.0.0.1 localhost\n127.0.1.1 one two\n' >/run/hosts
    mount --bind /run/hosts /etc/hosts
    hostname one
    ip netns add two
    ip link add wire type veth peer name wire netns two
    for host in 1 2; do
      ip=(ip)
      ((host == 1)) || ip+=(-n two)
      "${ip[@]}" address add "10.9.0.$host/24" dev wire
      "${ip[@]}" link set wire up
      "${ip[@]}" link set lo up
    done
    unset GLOO_SOCKET_IFNAME
    export OMPI_MCA_oob_tcp_if_include=wire OMPI_MCA_btl=self,vader,tcp
    exec mpirun --mca plm_rsh_agent "$self second" --host localhost:2,10.9.0.2:2 --bind-to none \
      --mca mpi_yield_when_idle 1 "$@"
    ;;
  second)  # in place of ssh
    shift 2
    exec ip netns exec two unshare --uts sh -c "hostname two; $*"
    ;;
  *)
    exec unshare --net --mount --uts "$self" first "$@"
    ;;
esac
