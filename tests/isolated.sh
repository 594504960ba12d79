#!/usr/bin/env bash
# Runs a command in namespaces of its own, where a kubelet cannot change the machine. It has no
# network but its own loopback, and what it writes to the folders named below ends with it.
set -euo pipefail

isolate() {
  mount --no-mtab -t tmpfs -o mode=755 tmpfs /run
  # Overlays, since a node adds folders to these and needs what they hold.
  for folder in /etc /usr/libexec; do
    layers=/run/overlays$folder
    mkdir -p "$layers"/{upper,work}
    mount -t overlay -o "lowerdir=$folder,upperdir=$layers/upper,workdir=$layers/work" none "$folder"
  done
  for folder in /etc/kubernetes /var/lib /var/log /var/tmp; do
    mkdir -p "$folder"
    mount -t tmpfs -o mode=755 tmpfs "$folder"
  done
  export TMPDIR=/var/tmp

  # Mounted anew, each hierarchy starts at this run's cgroup.
  hierarchies=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
  while read -r target type options; do
    umount "$target"
    mount -t "$type" -o "$options" "$type" "$target"
  done <<<"$hierarchies"

  hostname one
  ip link set lo up
  ip address add 192.0.2.1/32 dev lo
  printf '127.0.0.1 localhost\n192.0.2.1 one\n' >/etc/hosts

  # No namespace covers these sysctls, and the kubelet exits unless it can set them. It gets copies.
  mount --bind -o ro /proc/sys /proc/sys
  for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$name" >"/run/${name//\//.}"
    mount --bind "/run/${name//\//.}" "/proc/sys/$name"
  done

  readlink /proc/self/ns/{cgroup,ipc,mnt,net,pid,uts} >/run/isolated
}

if [[ $$ == 1 && ${1-} == --inside ]]; then
  shift
  isolate
  # No exec: as process 1, this shell reaps what the container runtime leaves.
  "$@"
  exit
fi

if (($# == 0)); then
  echo "usage: $0 COMMAND..." >&2
  exit 2
fi
if ! unshare --cgroup --ipc --mount --net --pid --uts true; then
  echo "$0 needs root, and the right to make namespaces" >&2
  exit 1
fi

cgroups=()
clean_up() {
  trap '' INT TERM HUP
  {
    jobs -p | xargs --no-run-if-empty kill -KILL || true
    wait
  } 2>/dev/null
  for cgroup in "${cgroups[@]}"; do
    # A cgroup is busy until the kernel has ended its last process.
    for _ in {1..100}; do
      find "$cgroup" -type d -delete 2>/dev/null && continue 2
      sleep 0.1
    done
    echo "$0 could not remove $cgroup" >&2
  done
}
trap clean_up EXIT

# Below the caller's own cgroups, so that its limits hold for the containers too.
mapfile -t own < <(grep -rlxs --include=cgroup.procs $$ /sys/fs/cgroup)
for parent in "${own[@]%/*}"; do
  cgroup=$parent/isolated-$$
  mkdir "$cgroup"
  cgroups+=("$cgroup")
  # A new cpuset of cgroup v1 is empty, and takes no process.
  if [[ -e $cgroup/tasks && -e $cgroup/cpuset.cpus ]]; then
    for file in cpuset.{cpus,mems}; do cat "$parent/$file" >"$cgroup/$file"; done
  fi
done

(
  for cgroup in "${cgroups[@]}"; do echo 0 >"$cgroup/cgroup.procs"; done
  exec setpriv --pdeathsig KILL \
    unshare --cgroup --ipc --mount --net --pid --uts --mount-proc --kill-child "$0" --inside "$@"
) <&0 &
wait $!
