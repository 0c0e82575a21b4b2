# shellcheck shell=bash
# A real Kubernetes control plane. Sourced inside a network and process namespace of its own,
# with $WORK an empty directory.

NODE_ADDRESS=10.200.0.1

start_api_server() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,1,system:masters" >"$WORK/tokens.csv"
  openssl genrsa -out "$WORK/accounts.key" 2048 2>/dev/null
  etcd --data-dir "$WORK/etcd" --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    >"$WORK/etcd.log" 2>&1 &
  kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$WORK/pki" \
    --bind-address 127.0.0.1 --secure-port 6443 --advertise-address $NODE_ADDRESS \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 \
    --token-auth-file "$WORK/tokens.csv" --authorization-mode RBAC \
    --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$WORK/accounts.key" \
    --service-account-signing-key-file "$WORK/accounts.key" >"$WORK/api-server.log" 2>&1 &

  export KUBECONFIG=$WORK/kubeconfig KUBECACHEDIR=$WORK/cache
  {
    kubectl config set-cluster test --server https://127.0.0.1:6443 \
      --certificate-authority "$WORK/pki/apiserver.crt"
    kubectl config set-credentials test --token "$token"
    kubectl config set-context test --cluster test --user test --namespace asof
    kubectl config use-context test
  } >/dev/null
  eventually 120 kubectl get --raw /readyz
}

start_controllers() {
  kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file "$WORK/accounts.key" --root-ca-file "$WORK/pki/apiserver.crt" \
    --flex-volume-plugin-dir "$WORK/flex" >"$WORK/controllers.log" 2>&1 &
  kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    >"$WORK/scheduler.log" 2>&1 &
}

# copy_manifests DIR: the manifests, with the nodes allowed to share a machine.
copy_manifests() {
  mkdir -p "$1/secrets"
  cp -r "$DEPLOY"/kubernetes/{*.yaml,one-machine} "$1"
  sed -i 's/^# components:/components:/' "$1/kustomization.yaml"
}
