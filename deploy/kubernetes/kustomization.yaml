# kubectl apply -k deploy/kubernetes, once secrets/ is filled: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: asof
resources:
  - namespace.yaml
  - asof.yaml

# With fewer machines than nodes, to try things out:
# components: [one-machine]

images:
  - name: localhost/asof
    newName: localhost/asof

# The names are fixed, so that renewed certificates reach the pods without a restart.
generatorOptions:
  disableNameSuffixHash: true
secretGenerator:
  - name: asof-tls
    type: kubernetes.io/tls
    files: [secrets/ca.crt, secrets/tls.crt, secrets/tls.key]
  - name: asof-admin
    files: [secrets/password]
