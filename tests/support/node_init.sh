# Process 1 of a test node: sh node_init.sh DIRECTORY. When it ends, the whole node does.
set -eu
[ $$ = 1 ] || { echo "this must be the first process of a private PID namespace" >&2; exit 1; }
node=$1

for path in /var/lib /var/log /run; do mount -t tmpfs tmpfs $path; done
mkdir -p /var/lib/kubelet /var/log/pods
mount --bind "$node/kubelet" /var/lib/kubelet
mount --bind "$node/pod-logs" /var/log/pods

# A test's own host files go over private copies of these, and into a /dev of the node's own.
if [ -d "$node/files" ]; then
    for top in usr etc home; do
        mkdir -p /run/layers/$top /run/layers/$top.work
        mount -t overlay -o lowerdir=/$top,upperdir=/run/layers/$top,workdir=/run/layers/$top.work \
            overlay /$top
    done
    mkdir /run/dev
    mount -t tmpfs -o mode=755 tmpfs /run/dev
    cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/kmsg /run/dev
    mkdir /run/dev/shm
    mount -t tmpfs tmpfs /run/dev/shm
    mount --move /run/dev /dev
    for top in usr etc home run dev; do
        [ ! -d "$node/files/$top" ] || cp -a "$node/files/$top/." /$top
    done
fi
# As under systemd. These mounts are private copies, so nothing reaches the host's.
mount --make-rshared /

# The kubelet insists on these values. It reads them from files of ours, and the host's stay.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

# The kubelet refuses a loopback node address. This one is reserved for documentation.
ip link set lo up
ip address add 192.0.2.1/32 dev lo

containerd --config "$node/containerd.toml" &
wait $!
