# Process 1 of a test node: sh node_init.sh DIRECTORY. When it ends, the whole node does.
set -eu
[ $$ = 1 ] || { echo "this must be the first process of a private PID namespace" >&2; exit 1; }
node=$1

for path in /var/lib /var/log /run; do mount -t tmpfs tmpfs $path; done
mkdir -p /var/lib/kubelet /var/log/pods
mount --bind "$node/kubelet" /var/lib/kubelet
mount --bind "$node/pod-logs" /var/log/pods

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
