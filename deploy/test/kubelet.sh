# shellcheck shell=bash
# A real Kubernetes node. Sourced inside deploy/test/box, after control-plane.sh.

# A kubelet sets three sysctls of the whole machine. Here they become private files.
shield_machine() {
  [[ ${IN_BOX:-} ]] || fail "a kubelet may run only inside deploy/test/box"
  local name
  for name in vm kernel fs; do
    mount --bind -o ro /proc/sys/$name /proc/sys/$name || fail "cannot protect /proc/sys/$name"
  done
  for name in vm/overcommit_memory kernel/panic kernel/panic_on_oops; do
    cat /proc/sys/$name >/run/${name#*/}
    mount --bind /run/${name#*/} /proc/sys/$name
    [[ $(stat -fc %T /proc/sys/$name) == tmpfs ]] || fail "cannot protect /proc/sys/$name"
  done
  mount --bind /dev/null /dev/kmsg || fail "cannot protect /dev/kmsg"
  mount -t tmpfs tmpfs /var/lib || fail "cannot protect /var/lib"
}

write_node_configuration() {
  mkdir "$WORK/cni"
  cat >"$WORK/cni/10.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.201.0.0/24", "routes": [{"dst": "10.200.0.0/24"}]}}]}
END
  cat >"$WORK/containerd.toml" <<END
version = 2
root = "$WORK/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$WORK/cni" }
END
  cat >"$WORK/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
address: $NODE_ADDRESS
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
oomScoreAdj: 0
maxOpenFiles: 4096
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%"}
volumePluginDir: $WORK/flex
resolvConf: ""
clusterDNS: [$NODE_ADDRESS]
clusterDomain: cluster.local
END
  cat >"$WORK/Corefile" <<END
cluster.local:53 {
  bind $NODE_ADDRESS
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG test
  }
}
END
}

# start_kubernetes IMAGES: a control plane and one node that has the images in that archive.
start_kubernetes() {
  shield_machine
  ip link add node0 type bridge
  ip addr add "$NODE_ADDRESS/24" dev node0
  ip link set node0 up
  start_api_server
  start_controllers
  write_node_configuration
  containerd -c "$WORK/containerd.toml" >"$WORK/containerd.log" 2>&1 &
  ctr --connect-timeout 60s -n k8s.io images import "$1" >/dev/null
  kubelet --config "$WORK/kubelet.yaml" --kubeconfig "$KUBECONFIG" --root-dir "$WORK/kubelet" \
    --cert-dir "$WORK/kubelet-pki" --hostname-override node0 --node-ip "$NODE_ADDRESS" \
    >"$WORK/kubelet.log" 2>&1 &
  coredns -conf "$WORK/Corefile" >"$WORK/coredns.log" 2>&1 &
  # The script's own clients then find pods by name, as a pod's would.
  printf 'nameserver %s\nsearch cluster.local\noptions ndots:5\n' "$NODE_ADDRESS" >/run/resolv.conf
  eventually 120 kubectl wait --for=condition=Ready node/node0
}

# add_volumes COUNT: stands in for a provisioner. They belong to root, as a new disk does.
add_volumes() {
  local number
  for number in $(seq "$1"); do
    mkdir -p "$WORK/volumes/$number/lost+found"
    kubectl apply -f - >/dev/null <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: volume-$number}
spec:
  capacity: {storage: 100Gi}
  accessModes: [ReadWriteOnce]
  local: {path: $WORK/volumes/$number}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node0]}]
END
  done
}
